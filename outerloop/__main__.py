"""The `outerloop` command: the operator's, or inside a leg the agent's."""

import os
import sys


def main() -> None:
    if "OUTERLOOP_KERNEL" in os.environ:
        # The client of the kernel that is running this leg, whichever version is installed here.
        client = os.path.join(os.environ["OUTERLOOP_KERNEL"], "outerloop")
        os.execv(client, [client, *sys.argv[1:]])
    from outerloop.cli.main import run

    run()


if __name__ == "__main__":
    main()
