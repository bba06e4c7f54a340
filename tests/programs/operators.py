"""Traces PyTorch's operators, and functions that take their arguments as Transformer Engine's do, one step each.

It prints what torch.utils.flop_counter counts. The arguments' order is that of Transformer Engine 2.2 to 2.18, and for
the last two steps that of 1.7 and 1.13.
"""

import json
import sys
import types

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import cclscope


class FusedAttnFunc(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx,
        is_training,
        max_seqlen_q,
        max_seqlen_kv,
        cu_q,
        cu_kv,
        padded_q,
        padded_kv,
        pages_k,
        pages_v,
        q,
        k,
        v,
        bias,
        scale,
        dropout,
        zero,
        qkv_layout,
        bias_type,
        attn_mask_type,
        window,
    ):
        return q.flatten(2) + 1

    @staticmethod
    def backward(ctx, gradient):
        return (None,) * 20


def function(name, output):
    def forward(ctx, *arguments):
        ctx.count = len(arguments)
        return torch.zeros(output)

    return type(
        name,
        (torch.autograd.Function,),
        {"forward": staticmethod(forward), "backward": staticmethod(lambda ctx, _: (None,) * ctx.count)},
    ).apply


def tensor(*shape):
    return torch.ones(shape, requires_grad=True)


def attention(layout, mask, length):
    first = (2, length) if layout == "bshd" else (length, 2)
    offsets, tensors = (
        torch.zeros(3, dtype=torch.int32),
        [tensor(*first, heads, size) for heads, size in [(8, 16), (2, 16), (2, 32)]],
    )
    return FusedAttnFunc.apply(
        True,
        length,
        length,
        offsets,
        offsets,
        None,
        None,
        None,
        None,
        *tensors,
        None,
        0.5,
        0.0,
        True,
        "_".join([layout] * 3),
        "no_bias",
        mask,
        (-1, 0),
    )


def products():
    return (tensor(32, 16) @ tensor(16, 8)).sum() + (tensor(3, 4, 5) @ tensor(3, 5, 6)).sum()


backends = "transformer_engine.pytorch.attention.dot_product_attention.backends"
sys.modules[backends] = types.ModuleType(backends)
sys.modules[backends].FusedAttnFunc = FusedAttnFunc
cclscope.hook()
cclscope.trace_compute(range(100))
q, offsets = tensor(2, 4, 24, 16), torch.zeros(3, dtype=torch.int32)
for case in [
    products,
    lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q),
    lambda: attention("sbhd", "causal", 64),
    lambda: attention("bshd", "no_mask", 48),
    lambda: function("_Linear", (40, 2, 12))(tensor(12, 20), tensor(10, 2, 20), tensor(12), None),
    lambda: function("_LayerNormLinear", (10, 2, 14))(tensor(10, 2, 20), tensor(20), tensor(20), tensor(14, 20), None),
    lambda: function("FusedAttnFunc", (2, 40, 64))(
        True, 40, 40, offsets, offsets, *[tensor(2, 40, 4, 16)] * 3, "bshd_bshd_bshd"
    ),
    lambda: function("_Linear", (6, 18))(tensor(18, 20), tensor(18, 20), tensor(6, 20), tensor(18), True),
]:
    cclscope.step()
    case().sum().backward()
cclscope.step(100)
with FlopCounterMode(display=False) as counter:
    products().backward()
grouped = (2, 8, 48, 16), (2, 8, 48, 16), (2, 8, 48, 32)
counts = {
    "products": counter.get_total_flops(),
    "forward": sdpa_flop_count(*[q.shape] * 3),
    "backward": sdpa_backward_flop_count(*[q.shape] * 4),
}
print(
    json.dumps(
        {
            **counts,
            "grouped": sdpa_flop_count(*grouped),
            "grouped backward": sdpa_backward_flop_count(grouped[2], *grouped),
        }
    )
)
