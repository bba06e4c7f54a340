"""The least that looks like DeepEP to a caller: its classes' and parameters' names, and where its results stand."""

import types

import deep_ep_cpp
import torch


class Event:
    def __init__(self, event):
        self.event = event

    def current_stream_wait(self):
        self.event.current_stream_wait()


def _values(x):
    return x[0] if isinstance(x, tuple) else x


def _new_rows(x, count):
    return _values(x).new_empty(count, _values(x).shape[-1])


class _Base:
    def _start(self, group):
        self.runtime = deep_ep_cpp.Buffer(group.rank(), group.size())

    def get_comm_stream(self):
        return self.runtime.stream

    def _exchange(self, x, previous, is_async, counts=False):
        return Event(self.runtime.exchange(_values(x), getattr(previous, "event", previous), is_async, counts))


class Buffer(_Base):
    def __init__(self, group, num_nvl_bytes):
        self._start(group)

    @staticmethod
    def capture():
        return Event(deep_ep_cpp.EventHandle())

    def dispatch(self, x, handle=None, num_worst_tokens=0, previous_event=None, async_finish=False, **others):
        counts = handle is None and not num_worst_tokens
        event = self._exchange(x, previous_event, async_finish, counts)
        rows = _new_rows(x, num_worst_tokens or deep_ep_cpp.routing.received)
        return (
            rows,
            None,
            None,
            deep_ep_cpp.routing.for_experts if counts else [],
            (_new_rows(x, len(_values(x))),),
            event,
        )

    def combine(self, x, handle, previous_event=None, async_finish=False):
        return _new_rows(x, len(handle[0])), None, self._exchange(x, previous_event, async_finish)

    def low_latency_dispatch(self, x, topk_idx, most, experts, async_finish=False, return_recv_hook=False):
        event, hook = self.runtime._low_latency(x, async_finish, return_recv_hook)
        return _new_rows(x, most * experts), None, (), Event(event), hook

    def low_latency_combine(self, x, topk_idx, weights, handle, async_finish=False, return_recv_hook=False):
        event, hook = self.runtime._low_latency(x, async_finish, return_recv_hook)
        return _new_rows(x, len(topk_idx)), Event(event), hook


class _Handle(types.SimpleNamespace):
    pass


class ElasticBuffer(_Base):
    def __init__(self, group, **others):
        self._start(group)

    def dispatch(self, x, handle=None, async_with_compute_stream=False, do_cpu_sync=None, **others):
        counts = handle is None and do_cpu_sync is not False
        event = self._exchange(x, None, async_with_compute_stream, counts)
        received = deep_ep_cpp.routing.received if counts or handle else 512
        handle = handle or _Handle(
            own=len(x),
            recv_src_metadata=torch.empty(received, device="cuda"),
            num_recv_tokens_per_expert_list=deep_ep_cpp.routing.for_experts if counts else [],
        )
        return _new_rows(x, received), None, None, handle, event

    def combine(self, x, handle, async_with_compute_stream=False):
        return _new_rows(x, handle.own), None, self._exchange(x, None, async_with_compute_stream)
