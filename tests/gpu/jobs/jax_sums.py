"""Two processes of JAX sum their arrays with a collective. It knows nothing of cclscope: jax_sums.py PORT GPUS.

Rank 0 prints a digest of the sums.
"""

import hashlib
import os
import sys

RANKS = 2
CALLS = 5
ELEMENTS = 1 << 16

address = f"127.0.0.1:{sys.argv[1]}"
gpus = int(sys.argv[2])
rank = int(os.fork() == 0)
os.environ["RANK"] = str(rank)
# JAX would take three quarters of the GPU's memory for each process.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if gpus < RANKS:
    # NCCL lets ranks share a GPU if they claim to be on different hosts.
    os.environ["NCCL_HOSTID"] = f"rank{rank}"

import jax  # noqa: E402
import numpy  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

jax.distributed.initialize(address, RANKS, rank, local_device_ids=[rank % gpus], coordinator_bind_address=address)
mesh = Mesh(jax.devices(), ("dp",))
sharded = NamedSharding(mesh, PartitionSpec("dp"))
add_rows = jax.jit(lambda rows: rows.sum(axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
ramp = numpy.arange(ELEMENTS, dtype=numpy.float32)
digest = hashlib.sha256()
for call in range(CALLS):
    own_row = (ramp * (rank + 1) + call)[None]
    sums = numpy.asarray(add_rows(jax.make_array_from_process_local_data(sharded, own_row)))
    assert numpy.array_equal(sums, 3 * ramp + RANKS * call), "a sum is wrong"
    digest.update(sums.tobytes())
jax.distributed.shutdown()
if rank == 0:
    print(digest.hexdigest())
    sys.exit(os.wait()[1] != 0)
