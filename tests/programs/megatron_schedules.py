"""Megatron-Core's schedules that bypass its usual functions, on one GPU. It knows nothing of cclscope.

megatron_schedules.py graph       FullCudaGraphWrapper and OptimizerCudaGraphWrapper
megatron_schedules.py combined    overlap_moe_expert_parallel_comm
"""

import sys
import warnings
from unittest.mock import MagicMock

warnings.simplefilter("ignore")
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

# These take Triton for granted.
for name in ("transformer.moe.ops.paged_stash", "ssm.gated_delta_net"):
    sys.modules[f"megatron.core.{name}"] = MagicMock()

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.full_cuda_graph import FullCudaGraphWrapper  # noqa: E402
from megatron.core.optimizer.optimizer_cuda_graph import OptimizerCudaGraphWrapper  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.pipeline_parallel.utils import AbstractSchedulePlan  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

WIDTH, MICROBATCHES, STEPS = 8, 2, 5


class Plan(AbstractSchedulePlan):
    """A real model's plan alternates between the layers of the two passes."""

    def __init__(self, model, inputs):
        self.model, self.inputs, self.event = model, inputs, torch.cuda.Event()

    @staticmethod
    def run(forward, backward, b_grad=None, **callbacks):
        if backward is not None:
            backward.outputs.backward(b_grad)
        if forward is not None:
            forward.outputs = forward.model(forward.inputs)
            return forward.outputs


class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.model_type = config, ModelType.encoder_or_decoder
        self.linear = torch.nn.Linear(WIDTH, WIDTH)

    def set_input_tensor(self, tensors):
        pass

    def forward(self, inputs):
        return self.linear(inputs).tanh()

    def build_schedule_plan(self, inputs):
        return Plan(self, inputs)


def loss(outputs):
    return outputs.square().mean(), {}


def forward_step(data, model, return_schedule_plan=False):
    inputs = next(data)["inputs"]
    return model.build_schedule_plan(inputs) if return_schedule_plan else model(inputs), loss


torch.cuda.set_device(0)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel(1, 1)
tensor_parallel.model_parallel_cuda_manual_seed(0, use_cudagraphable_rng=True)
torch.manual_seed(0)
config = TransformerConfig(num_layers=1, hidden_size=WIDTH, num_attention_heads=1)
# The constructor would insist on experts and on Transformer Engine.
config.overlap_moe_expert_parallel_comm = sys.argv[1] == "combined"
model = Model(config).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule, update = get_forward_backward_func(), optimizer.step
if sys.argv[1] == "graph":
    schedule, update = FullCudaGraphWrapper(schedule), OptimizerCudaGraphWrapper(update)


def run_schedule(forward_only):
    schedule(
        forward_step_func=forward_step,
        data_iterator=iter([{"inputs": torch.randn(1, 1, WIDTH).cuda()} for _ in range(MICROBATCHES)]),
        model=[model],
        num_microbatches=MICROBATCHES,
        seq_length=1,
        micro_batch_size=1,
        forward_only=forward_only,
    )


for _ in range(STEPS):
    optimizer.zero_grad(set_to_none=False)
    run_schedule(forward_only=False)
    update()
with torch.no_grad():
    run_schedule(forward_only=True)
print(model.linear.weight.cpu().sum().item())
