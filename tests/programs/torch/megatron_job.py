"""Megatron-Core with its distributed optimizer, on four ranks: megatron_job.py TP PP CP EP.

The groups, the schedule, the parallel layers, the gradient buffers and the optimizer are Megatron's. Its attention
and its router need kernels that the virtual GPU lacks, so the model makes their all-to-alls itself.
"""

import sys
import warnings
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from common import DEVICE, finish, keep, start

warnings.simplefilter("ignore")
# These modules take Triton for granted.
for name in ("transformer.moe.ops.paged_stash", "ssm.gated_delta_net"):
    sys.modules[f"megatron.core.{name}"] = MagicMock()

from megatron.core import distributed, optimizer, parallel_state, pipeline_parallel, tensor_parallel  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

WIDTH = 32
LENGTH = 8
BATCH = 2
MICROBATCHES = 4
STEPS = 4
TP, PP, CP, EP = map(int, sys.argv[1:])


class Feedforward(torch.nn.Module):
    def __init__(self, config, is_expert):
        super().__init__()
        options = {
            "config": config,
            "init_method": config.init_method,
            "bias": False,
            "skip_bias_add": True,
            "is_expert": is_expert,
        }
        self.up = tensor_parallel.ColumnParallelLinear(WIDTH, 4 * WIDTH, **options)
        self.down = tensor_parallel.RowParallelLinear(4 * WIDTH, WIDTH, input_is_parallel=True, **options)

    def forward(self, hidden):
        return self.down(torch.tanh(self.up(hidden)[0]))[0]


class Stage(torch.nn.Module):
    model_type = ModelType.encoder_or_decoder
    vp_stage = None
    pre_process = False
    share_embeddings_and_output_weights = False

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.dense = Feedforward(config, is_expert=False)
        self.expert = Feedforward(config, is_expert=True) if EP > 1 else None

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, data):
        hidden = self.dense(data if self.received is None else self.received)
        if CP > 1:
            hidden = tensor_parallel.all_to_all(parallel_state.get_context_parallel_group(), hidden)
        if EP > 1:
            experts = parallel_state.get_expert_model_parallel_group()
            hidden = tensor_parallel.all_to_all(experts, self.expert(tensor_parallel.all_to_all(experts, hidden)))
        # The schedule frees what it sends, which must not be a view.
        return hidden + 1


def forward_step(batches, model):
    return model(next(batches)), lambda output: (output.square().mean(), {})


def make_model():
    parallel_state.initialize_model_parallel(TP, PP, context_parallel_size=CP, expert_model_parallel_size=EP)
    config = TransformerConfig(
        num_layers=PP,
        hidden_size=WIDTH,
        num_attention_heads=4,
        num_moe_experts=EP if EP > 1 else None,
        add_bias_linear=False,
        tensor_model_parallel_size=TP,
        pipeline_model_parallel_size=PP,
        context_parallel_size=CP,
        expert_model_parallel_size=EP,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    options = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    return distributed.DistributedDataParallel(config, options, Stage(config).to(DEVICE))


def main():
    start()
    model = make_model()
    options = optimizer.OptimizerConfig(lr=0.01, clip_grad=0, use_distributed_optimizer=True)
    adam = optimizer.get_megatron_optimizer(options, [model])
    torch.manual_seed(parallel_state.get_data_parallel_rank(with_context_parallel=True))
    for _ in range(STEPS):
        before = [weight.detach().cpu() for weight in model.parameters()]
        model.zero_grad_buffer()
        pipeline_parallel.get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(torch.randn(MICROBATCHES, LENGTH // CP, BATCH, WIDTH).to(DEVICE)),
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        adam.step()
        for weight, old in zip(model.parameters(), before, strict=True):
            assert weight.cpu().isfinite().all() and not weight.cpu().equal(old)
            keep(weight)
    dist.barrier()
    finish()


if __name__ == "__main__":
    main()
