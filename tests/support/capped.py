"""Run Python under a cap on its memory and CPU time, so that a refusal is shown to be cheap on any machine."""

import resource
import subprocess
import sys
import textwrap

MEMORY = 400 << 20
CPU_SECONDS = 30


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


def capped(script, *args):
    """The lines that the script prints. It may call `refusal(function, *args)` for the message."""
    prelude = """
        import sys
        from outerloop.common.errors import Refused
        def refusal(function, *args):
            try:
                function(*args)
            except Refused as error:
                return str(error)
            return "accepted"
    """
    argv = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(script), *map(str, args)]
    done = subprocess.run(argv, preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 0, (done.returncode, done.stderr[-2000:])
    return done.stdout.splitlines()
