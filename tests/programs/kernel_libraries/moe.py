"""moe.py forms | hang | FORM FAULT: layers of experts over whichever `deep_ep` is on the path.

`forms` calls each form that the release has, in a span of its name. The others run steps with a fault on rank 2.
"""

import inspect
import sys
import time

import deep_ep_extension
import ranks
import torch
import torch.distributed as dist
from deep_ep_extension import routing
from ranks import capture, work

import cclscope

HIDDEN = 128
OWN = 16
EXPERTS = 8
FAULTY_RANK = 2
STEPS = 12


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(*shape, dtype=dtype, device="cuda")


def wait(event):
    if event.event is not None:
        event.current_stream_wait()


class Layer:
    def __init__(self):
        # Some releases use the GPU as they are imported, so this comes after the fork.
        deep_ep = deep_ep_extension.install()
        self.v1 = deep_ep.Buffer(dist.group.WORLD, 1024)
        # A buffer that needs no NVSHMEM doesn't set this.
        self.v1.nvshmem_qp_depth = 1024
        if hasattr(deep_ep, "ElasticBuffer"):
            self.v2 = deep_ep.ElasticBuffer(dist.group.WORLD, num_bytes=1024, num_allocated_qps=129)
        self.x = empty(OWN, HIDDEN)
        self.indices = empty(OWN, 2, dtype=torch.int64)
        self.layout = dict.fromkeys(("num_tokens_per_rank", "is_token_in_rank", "num_tokens_per_expert"), self.indices)
        self.expert_ms = 0

    def normal(self, x=None, dispatch_options=None, **options):
        x = self.x if x is None else x
        received, _, _, _, handle, event = self.v1.dispatch(x, **self.layout, **options, **(dispatch_options or {}))
        wait(event)
        work(self.expert_ms)
        rows = (received[0] if isinstance(received, tuple) else received).shape[0]
        wait(self.v1.combine(empty(rows, HIDDEN), handle, async_finish=bool(options))[-1])
        return handle

    def asynchronous(self):
        with cclscope.span("before"):
            work(30)
        self.normal(async_finish=True)

    def after_event(self):
        with cclscope.span("before"):
            work(30)
        self.normal(async_finish=True, previous_event=self.v1.capture())

    def fp8(self):
        self.normal((empty(OWN, HIDDEN, dtype=torch.float8_e4m3fn), empty(OWN, 1, dtype=torch.float32)))

    def cached(self):
        self.v1.dispatch(self.x, self.normal())

    def across_hosts(self):
        self.v1.runtime.hosts = 2
        self.cached()
        self.v1.runtime.hosts = 1

    def uncounted(self):
        self.normal(dispatch_options={"num_worst_tokens": 512})

    def refused(self):
        try:
            self.normal(self.x.t())
        except RuntimeError as error:
            assert "contiguous" in str(error)
        else:
            raise AssertionError("the library's error was swallowed")

    def low_latency(self, **options):
        received, _, handle, event, hook = self.v1.low_latency_dispatch(self.x, self.indices, 64, EXPERTS, **options)
        hook() if hook else wait(event)
        work(self.expert_ms)
        _, event, hook = self.v1.low_latency_combine(empty(512, HIDDEN), self.indices, None, handle, **options)
        hook() if hook else wait(event)

    def low_latency_async(self):
        self.low_latency(async_finish=True)

    def low_latency_hook(self):
        self.low_latency(return_recv_hook=True)

    def elastic(self, do_cpu_sync=None, **options):
        received, _, _, handle, event = self.v2.dispatch(
            self.x, topk_idx=self.indices, num_experts=EXPERTS, num_sms=4, do_cpu_sync=do_cpu_sync, **options
        )
        wait(event)
        work(self.expert_ms)
        wait(self.v2.combine(received, handle, **options)[-1])
        return handle

    def elastic_async(self):
        self.elastic(async_with_compute_stream=True)

    def elastic_cached(self):
        self.v2.dispatch(self.x, handle=self.elastic(), num_sms=4)

    def elastic_uncounted(self):
        self.elastic(do_cpu_sync=False)

    def graph_with_hook(self):
        replay(capture(self.low_latency_hook))

    def graph_async(self):
        """CUDA refuses a graph whose own stream has not waited for all of it. The virtual GPU doesn't check that."""
        awaited = []
        real = torch.cuda.Stream.wait_event

        def body():
            self.low_latency_async()
            torch.cuda.Stream.wait_event = lambda stream, event: awaited.append(stream) or real(stream, event)

        graph = capture(body)
        torch.cuda.Stream.wait_event = real
        assert len(awaited) == 1 and awaited[0] != self.v1.get_comm_stream()
        replay(graph)


def replay(graph):
    for _ in range(3):
        graph.replay()


def forms(rank):
    layer = Layer()
    routing.received, routing.for_experts = 20 + rank, [10, 15 + rank]
    names = ["normal", "fp8", "cached", "across_hosts", "refused", "low_latency", "low_latency_hook", "graph_with_hook"]
    if hasattr(layer.v1, "get_comm_stream"):
        names += ["asynchronous", "after_event", "low_latency_async", "graph_async"]
    if "num_worst_tokens" in inspect.signature(layer.v1.dispatch).parameters:
        names.append("uncounted")
    if hasattr(layer, "v2"):
        names += ["elastic", "elastic_async", "elastic_cached", "elastic_uncounted"]
    for name in names:
        with cclscope.span(name, stream=False):
            getattr(layer, name)()
        if rank == 0:
            ranks.say_ran(name)


def hang(rank):
    """One rank never makes its fourth dispatch, and the others give up."""
    layer = Layer()
    routing.received, routing.for_experts = 20, [10, 10]
    for _ in range(3):
        layer.normal()
    ranks.cudart.cudaDeviceSynchronize()
    routing.gives_up = True
    if rank != FAULTY_RANK:
        try:
            layer.normal()
        except RuntimeError as error:
            assert "timeout" in str(error)
    dist.barrier()
    ranks.libc.exit(0)


def steps(rank):
    form, fault = sys.argv[1:]
    fault = fault if rank == FAULTY_RANK else None
    layer = Layer()
    share = 4 if fault == "hot" else 1
    routing.received, routing.for_experts = 20 * share, [10, 20 * share - 10]
    layer.expert_ms = 40 * (4 if fault in ("hot", "slow") else 1)
    for _ in range(STEPS):
        cclscope.step()
        work(20)
        if fault == "late":
            time.sleep(0.2)
        getattr(layer, form)()
    ranks.cudart.cudaDeviceSynchronize()
    cclscope.step()


if sys.argv[1] == "forms":
    ranks.run(2, forms)
else:
    ranks.run(4, hang if sys.argv[1] == "hang" else steps)
