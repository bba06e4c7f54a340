"""Real Megatron-Core on CPUs over gloo. It knows nothing of cclscope: megatron_job.py TP PP CHUNKS.

Each rank prints a digest of its gradients and its weights. SLOW_STAGE names a stage that sleeps in each forward pass.
"""

import hashlib
import os
import sys
import time
import warnings
from unittest.mock import MagicMock

warnings.simplefilter("ignore")
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

# Megatron takes Triton and a GPU for granted.
for name in ("transformer.moe.ops.paged_stash", "ssm.gated_delta_net"):
    sys.modules[f"megatron.core.{name}"] = MagicMock()
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.current_stream = torch.cuda.Stream = MagicMock()
for name in ("zeros", "tensor", "empty", "ones"):
    setattr(
        torch,
        name,
        lambda *a, _real=getattr(torch, name), **k: _real(
            *a, **{**k, "device": "cpu"} if k.get("device") == "cuda" else k
        ),
    )

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.optimizer import OptimizerConfig  # noqa: E402
from megatron.core.optimizer.optimizer import FP32Optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

WIDTH, LENGTH, BATCH, MICROBATCHES, STEPS = 64, 8, 2, 4, 7
tp, pp, chunks = map(int, sys.argv[1:])
torch.set_num_threads(1)
dist.init_process_group(
    "gloo", init_method=f"file://{os.path.abspath('store')}", rank=int(os.environ["RANK"]), world_size=4
)
virtual = chunks if chunks > 1 else None
parallel_state.initialize_model_parallel(tp, pp, virtual)
stage = parallel_state.get_pipeline_model_parallel_rank()
config = TransformerConfig(
    num_layers=pp * chunks,
    hidden_size=WIDTH,
    num_attention_heads=4,
    tensor_model_parallel_size=tp,
    pipeline_model_parallel_size=pp,
    virtual_pipeline_model_parallel_size=virtual,
    pipeline_dtype=torch.float32,
    use_cpu_initialization=True,
    batch_p2p_comm=not virtual,
    overlap_p2p_comm=bool(virtual),
    finalize_model_grads_func=finalize_model_grads,
)


class Chunk(torch.nn.Module):
    def __init__(self, number):
        super().__init__()
        torch.manual_seed(stage * 10 + number)
        common = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}
        self.up = tensor_parallel.ColumnParallelLinear(WIDTH, 4 * WIDTH, **common)
        self.down = tensor_parallel.RowParallelLinear(4 * WIDTH, WIDTH, input_is_parallel=True, **common)
        self.config, self.model_type, self.vp_stage = config, ModelType.encoder_or_decoder, number if virtual else None
        self.pre_process, self.share_embeddings_and_output_weights = False, False

    def set_input_tensor(self, tensors):
        self.input = tensors[0]

    def forward(self, data):
        if os.environ.get("SLOW_STAGE") == str(stage):
            time.sleep(0.1)
        return self.down(torch.tanh(self.up(data if self.input is None else self.input)[0]))[0]


def forward_step(data, model):
    return model(next(data)), lambda output: (output.pow(2).mean(), {})


models = [DistributedDataParallel(config, DistributedDataParallelConfig(), Chunk(number)) for number in range(chunks)]
parameters = [parameter for model in models for parameter in model.parameters()]
optimizer = FP32Optimizer(torch.optim.SGD(parameters, lr=0.1), OptimizerConfig(clip_grad=0), None)
torch.manual_seed(parallel_state.get_data_parallel_rank())
digest = hashlib.sha256()
for _ in range(STEPS):
    for model in models:
        model.zero_grad_buffer()
    data = torch.randn(MICROBATCHES, LENGTH, BATCH, WIDTH)
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(data) for _ in models],
        model=models,
        num_microbatches=MICROBATCHES,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    for parameter in parameters:
        assert parameter.main_grad.any()
        digest.update(parameter.main_grad.numpy().tobytes() + parameter.detach().numpy().tobytes())
    optimizer.step()
# The distributed optimizer sums its gradients' norms over this group.
dist.all_reduce(torch.ones(1), group=parallel_state.get_intra_distributed_optimizer_instance_group())
dist.barrier()
print(dist.get_rank(), digest.hexdigest())
dist.destroy_process_group()
