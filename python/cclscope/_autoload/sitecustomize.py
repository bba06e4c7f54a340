"""`cclscope run --hooks` puts this folder on the PYTHONPATH, so that each Python of the job runs this as it starts."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


if sys.version_info[:2] >= (3, 9):
    try:
        _run(importlib.machinery.PathFinder.find_spec("cclscope", [os.path.dirname(os.path.dirname(_here))]))
        sys.modules["cclscope"].hook()
    except Exception as error:
        sys.stderr.write("cclscope: no hooks in this Python: " + str(error) + "\n")

# The one that this hides.
_run(importlib.machinery.PathFinder.find_spec("sitecustomize"))
