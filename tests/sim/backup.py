"""A backup of the state root, which is later restored while the scheduler and the forge have gone on."""

import shutil
from copy import deepcopy


class Backup:
    def __init__(self, month):
        self.month, self.engine = month, month.engine
        self.at, self.jobs, self.path = month.engine.now, set(month.scheduler.jobs), month.root.path.with_name("backup")
        self.researchers, self.published = deepcopy((month.researchers, month.checks.published))
        self.usd, self.skews = month.checks.usd, month.skews
        self.held = {job.id for job in month.scheduler.jobs.values() if job.held}
        shutil.rmtree(self.path, ignore_errors=True)
        shutil.copytree(month.root.path, self.path)

    def restore(self):
        month = self.month
        self.engine.note("restore")
        self.engine.kill_all()
        shutil.rmtree(month.root.path)
        self.path.rename(month.root.path)
        month.researchers = self.researchers  # Their workspaces are in the root.
        month.open_onlooker()
        for job in month.scheduler.jobs.values():
            was_released_since = job.id in self.held and not job.held
            job.is_forgotten = job.id not in self.jobs or (was_released_since and not month.checks.is_known(job))
            for task in job.tasks.values():
                if task.recorded and self.at < task.recorded <= self.engine.now:
                    task.recorded = None
        month.checks.restored(self)
