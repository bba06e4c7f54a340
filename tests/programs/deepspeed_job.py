"""DeepSpeed's real pipeline engine on two CPUs over gloo. It knows nothing of cclscope."""

import itertools
import os
import sys

import deepspeed
import torch

torch.set_num_threads(1)
# It would compile a faster all-reduce first.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group(
    "gloo", init_method=f"file://{os.path.abspath('store')}", rank=int(os.environ["RANK"]), world_size=2
)
deepspeed.init_distributed("gloo")
layers = [torch.nn.Linear(8, 8) for _ in range(4)]
model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
for _ in range(3):
    engine.train_batch(itertools.repeat((torch.ones(2, 8), torch.zeros(2, 8))))
torch.distributed.barrier()
