import pytest
from hypothesis import settings

from tests.support.lab import Lab
from tests.support.slurm import cluster

settings.register_profile("seeded", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def slurm():
    """Each test process has a cluster of its own, so a test may fill it or stop its daemons."""
    with cluster() as running:
        yield running


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def slurm_lab(tmp_path, slurm):
    lab = Lab(tmp_path, slurm)
    yield lab
    slurm.control("up")
    lab.close()
