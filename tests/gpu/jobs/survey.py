"""Prints, as JSON, what this Python has for the checks."""

import importlib.metadata
import importlib.util
import json
import pathlib
import sys


def wheel_nccl() -> "str | None":
    """The folder with the NCCL that PyTorch's and JAX's wheels depend on."""
    for folder in sys.path:
        library = pathlib.Path(folder, "nvidia/nccl/lib/libnccl.so.2")
        if library.exists():
            return str(library.parent)
    return None


found = {"nccl": wheel_nccl(), "jax": importlib.metadata.version("jax") if importlib.util.find_spec("jax") else None}
if importlib.util.find_spec("torch"):
    import torch

    if torch.cuda.is_available():
        found.update(torch=torch.__version__, gpus=torch.cuda.device_count(), device=torch.cuda.get_device_name(0))
print(json.dumps(found))
