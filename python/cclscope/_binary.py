"""The `cclscope` command."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig


def command() -> str:
    """That which was installed with this package, or else the one on the PATH."""
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), os.environ.get("PATH", "")]
    found = shutil.which("cclscope", path=os.pathsep.join(folders))
    if found is None:
        raise OSError("there is no cclscope on the PATH")
    return found


def run(*arguments: str) -> str:
    ran = subprocess.run([command(), *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if ran.returncode:
        raise OSError(ran.stderr.strip())
    return ran.stdout
