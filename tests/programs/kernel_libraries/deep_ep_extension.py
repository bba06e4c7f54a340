"""Takes the place of DeepEP's compiled extension, under a release's own Python or under our stand-in for that.

It uses the streams as DeepEP does. A job says how its tokens are routed, in `routing`.
"""

import os
import sys
import types

import torch
from ranks import Team, wait_for

routing = types.SimpleNamespace(received=0, for_experts=[], gives_up=False)
topk_idx_t = torch.int64


def install():
    sys.modules["deep_ep_cpp"] = sys.modules["deep_ep._C"] = sys.modules[__name__]
    os.environ.update(EP_SUPPRESS_NCCL_CHECK="1", EP_NCCL_ROOT_DIR="none", CUDA_HOME="none")
    import deep_ep

    deep_ep._C = sys.modules[__name__]
    return deep_ep


def _nothing(*arguments):
    return 0


Config = init_jit = get_local_nccl_unique_id = create_nccl_comm = destroy_nccl_comm = _nothing


def _rows(x, count):
    return torch.empty(count, x.shape[-1], dtype=x.dtype, device=x.device)


def _indices(count=1):
    return torch.empty(count, dtype=torch.int32, device="cuda")


def _order(later, earlier):
    """In C++, where no hook sees it."""
    event = torch._C._CudaEventBase()
    event.record(earlier)
    event.wait(later)


class EventHandle:
    def __init__(self, stream=None):
        self._event = torch._C._CudaEventBase()
        self._event.record(stream or torch.cuda.current_stream())

    def current_stream_wait(self):
        self._event.wait(torch.cuda.current_stream())


class _Runtime:
    def __init__(self, rank, size, *others):
        self.team = Team(rank, size)
        self.stream = torch.cuda.Stream()
        self.own_tokens = 0

    def get_comm_stream(self):
        return self.stream

    def exchange(self, x, previous, is_async, waits_for_counts=False):
        if not x.is_contiguous():
            raise RuntimeError("x must be contiguous")
        if previous is None:
            _order(self.stream, torch.cuda.current_stream())
        else:
            previous._event.wait(self.stream)
        self.team.meet(self.stream)
        if waits_for_counts:
            if routing.gives_up:
                raise RuntimeError("timeout while waiting for the counts")
            wait_for(self.stream)
        if is_async:
            return EventHandle(self.stream)
        _order(torch.cuda.current_stream(), self.stream)
        return None


class Buffer(_Runtime):
    get_local_device_id = get_local_ipc_handle = get_local_nvshmem_unique_id = sync = _nothing
    get_rdma_rank = get_root_rdma_rank = _nothing
    hosts = 1

    def is_available(self):
        return True

    def get_num_rdma_ranks(self):
        return self.hosts

    def _dispatch(self, x, scales, is_cached, worst, control):
        self.own_tokens = x.shape[0]
        is_counted = not is_cached and not worst
        event = self.exchange(x, *control[:2], waits_for_counts=is_counted)
        received = _rows(x, worst or routing.received)
        return (received, scales, None, None, list(routing.for_experts) if is_counted else []), event

    def intranode_dispatch(self, x, scales, *others):
        # Later releases have the most tokens after the experts' alignment.
        worst = others[9] if len(others) == 14 else 0
        first, event = self._dispatch(x, scales, others[2] is None, worst, others[-3:])
        return *first, *(_indices(routing.received) for _ in range(5)), event

    def internode_dispatch(self, x, scales, *others):
        first, event = self._dispatch(x, scales, others[2] is None, 0, others[-3:])
        return *first, *(_indices(routing.received) for _ in range(9)), event

    def intranode_combine(self, x, *others):
        return _rows(x, self.own_tokens), None, self.exchange(x, *others[-3:-1])

    internode_combine = intranode_combine

    def _low_latency(self, x, is_async, has_hook):
        if not has_hook:
            return self.exchange(x, None, is_async), None
        stream = torch.cuda.current_stream()
        self.team.send(stream)
        return None, lambda: self.team.receive(stream)

    def low_latency_dispatch(self, x, indices, *others):
        return _rows(x, 512), _indices(), _indices(), _indices(), _indices(), *self._low_latency(x, *others[-2:])

    def low_latency_combine(self, x, indices, *others):
        # Later releases have the output last.
        flags = others[-2:] if isinstance(others[-1], bool) else others[-3:-1]
        return _rows(x, indices.shape[0]), *self._low_latency(x, *flags)


class ElasticBuffer(_Runtime):
    def get_logical_domain_size(self):
        return 1, self.team.size

    get_physical_domain_size = get_logical_domain_size

    def dispatch(self, x, scales, indices, weights, statistics, cached_count, *others):
        # The first release of V2 takes and returns fewer values.
        is_first = len(others) == 19
        previous, _, is_async, _, _, is_counted = others[-8:-2] if is_first else others[-9:-3]
        self.own_tokens = x.shape[0]
        event = self.exchange(x, previous, is_async, waits_for_counts=is_counted)
        count = routing.received if is_counted or cached_count else 512
        counts = ([] if is_first else [count, count]) + [list(routing.for_experts) if is_counted else []]
        tables = [_indices(count) for _ in range(6 if is_first else 7)]
        return _rows(x, count), scales, None, None, indices, *counts, *tables, event

    def combine(self, x, *others):
        previous, _, is_async = others[-5:-2]
        return _rows(x, self.own_tokens), None, self.exchange(x, previous, is_async)
