"""vLLM's own GPU worker and groups, around a model that only sleeps and all-reduces. The GPU of rank 1 is slow."""

import torch
from ranks import capture, work
from vllm.distributed import graph_capture, tensor_model_parallel_all_reduce
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker import gpu_worker

SLOW_RANK = 1


class Model(torch.nn.Module):
    """vLLM's configuration looks at it, and nothing runs it."""

    def __init__(self, vllm_config, prefix=""):
        super().__init__()

    def embed_input_ids(self, input_ids):
        pass

    def forward(self, input_ids, positions):
        pass

    def compute_logits(self, hidden_states):
        pass


class Runner:
    is_pooling_model = False

    def __init__(self, rank, device):
        self.rank = rank
        self.small = torch.zeros(256, device=device)
        # The custom all-reduce takes only multiples of 16 bytes, so this goes to NCCL.
        self.odd = torch.zeros(3, device=device)
        self.forward()
        with graph_capture(device):
            self.layer()
            self.graph = capture(self.layer)

    def layer(self):
        work(100 if self.rank == SLOW_RANK else 20)
        tensor_model_parallel_all_reduce(self.small)

    def forward(self):
        self.layer()
        tensor_model_parallel_all_reduce(self.odd)

    def execute_model(self, *arguments):
        self.forward()
        self.graph.replay()
        torch.cuda.synchronize()

    def sample_tokens(self, grammar):
        return EMPTY_MODEL_RUNNER_OUTPUT

    def shutdown(self):
        pass


class Worker(gpu_worker.Worker):
    def _validate_triton(self):
        pass

    def init_device(self):
        self.device = torch.device("cuda", self.local_rank)
        torch.cuda.set_device(self.device)
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank
        )

    def load_model(self):
        self.model_runner = Runner(self.rank, self.device)
