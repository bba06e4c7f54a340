"""forwarding_launcher.py CMD...: starts a command as vLLM's Ray executor starts a worker.

The worker comes from a cluster that was running before the job, and gets only the driver's variables that have one of a
few prefixes. The search paths stand for the cluster's own environment.
"""

import os
import sys

PREFIXES = ("VLLM_", "LMCACHE_", "NCCL_", "UCX_", "HF_", "HUGGING_FACE_")
OF_THE_CLUSTER = ("PATH", "LD_LIBRARY_PATH")

variables = {name: value for name, value in os.environ.items() if name.startswith(PREFIXES) or name in OF_THE_CLUSTER}
os.execvpe(sys.argv[1], sys.argv[1:], variables)
