"""The `cclscope` command."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sysconfig

# `cclscope run` sets a copy of each variable under NCCL's prefix.
_OUR_PREFIXES = ("CCLSCOPE_", "NCCL_CCLSCOPE_")


def command() -> str:
    """That which was installed with this package, or else the one on the PATH."""
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), os.environ.get("PATH", "")]
    found = shutil.which("cclscope", path=os.pathsep.join(folders))
    if found is None:
        raise OSError("there is no cclscope on the PATH")
    return found


def environment() -> dict[str, str]:
    """This process's variables, without those that would preload the runtime into the command or make it record."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_OUR_PREFIXES)}
    preloaded = re.split("[: ]+", variables.pop("LD_PRELOAD", ""))
    ours = ("", os.environ.get("CCLSCOPE_NCCL"))
    others = [path for path in preloaded if path not in ours and not os.path.basename(path).startswith("libcclscope")]
    if others:
        variables["LD_PRELOAD"] = ":".join(others)
    return variables


def run(*arguments: str) -> str:
    ran = subprocess.run([command(), *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if ran.returncode:
        raise OSError(ran.stderr.strip())
    return ran.stdout
