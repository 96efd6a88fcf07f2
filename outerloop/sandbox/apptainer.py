"""Apptainer: the programs of an image, and nothing of the host but what is bound."""

import os

from outerloop.common.errors import Unavailable
from outerloop.sandbox.box import INSIDE, Box

PROGRAM = "apptainer"


def command(box: Box, program: str) -> list[str]:
    if not box.image or not os.path.exists(box.image):
        raise Unavailable(f"the image {box.image or ''} does not exist; set sandbox.image to a SIF file or a folder")
    argv = [program, "--silent", "exec", "--containall", "--no-privs", "--no-mount", "hostfs,bind-paths,cwd"]
    argv += ["--nv"] if box.gpus else []
    argv += [] if box.network else ["--net", "--network", "none"]
    binds = [(box.writable["scratch"], "/tmp", "rw"), *((path, path, "ro") for path in box.mounts)]
    binds += [(path, f"{INSIDE}/{name}", "rw") for name, path in box.writable.items()]
    binds += [(path, f"{INSIDE}/{name}", "ro") for name, path in box.readable.items()]
    for source, target, mode in binds:
        argv += ["--bind", f"{source}:{target}:{mode}"]
    return [*argv, box.image]
