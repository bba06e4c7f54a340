"""The model of megatron_job.py with sleeps for its work: FAULT=NAME megatron_planted.py TP PP CP EP.

The fault is `slow-gpu`, `late-host`, `slow-stage` or `none`. Rank 0 prints its mean step.
"""

import os
import time
from collections.abc import Iterator
from typing import Any

import megatron_job as job
import torch
from common import DEVICE, RANK, finish, start

STEPS = 11
FORWARD_SECONDS = 0.15
FAULT = os.environ["FAULT"]
SLOW_RANKS = {"slow-gpu": [3], "slow-stage": [2, 3]}.get(FAULT, [])
GPU_SLOWDOWN = 1.8 if RANK in SLOW_RANKS else 1.0
LOADING_SECONDS = 1.25 if FAULT == "late-host" and RANK == 1 else 0.05


def work_on_gpu(seconds: float) -> None:
    """The virtual GPU's clock runs at 1 GHz."""
    torch.cuda._sleep(int(seconds * GPU_SLOWDOWN * 1e9))


def forward_step(batches: Iterator[Any], model: Any) -> Any:
    work_on_gpu(FORWARD_SECONDS)
    output, loss = job.forward_step(batches, model)
    output.register_hook(lambda gradient: work_on_gpu(2 * FORWARD_SECONDS))
    return output, loss


def train_step(model: Any, adam: Any) -> None:
    time.sleep(LOADING_SECONDS)
    model.zero_grad_buffer()
    job.pipeline_parallel.get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(torch.randn(job.MICROBATCHES, job.LENGTH, job.BATCH, job.WIDTH).to(DEVICE)),
        model=model,
        num_microbatches=job.MICROBATCHES,
        seq_length=job.LENGTH,
        micro_batch_size=job.BATCH,
    )
    adam.step()
    torch.cuda.synchronize()


def main() -> None:
    start()
    model = job.make_model()
    options = job.optimizer.OptimizerConfig(lr=0.01, clip_grad=0, use_distributed_optimizer=True)
    adam = job.optimizer.get_megatron_optimizer(options, [model])
    train_step(model, adam)
    second_step_began = time.monotonic()
    for _ in range(STEPS - 1):
        train_step(model, adam)
    if RANK == 0:
        print(f"step_us {(time.monotonic() - second_step_began) / (STEPS - 1) * 1e6:.0f}", flush=True)
    torch.distributed.barrier()
    finish()


main()
