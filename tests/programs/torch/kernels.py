"""Checks the virtual GPU's versions of PyTorch's kernels against PyTorch's own for CPUs. It needs no torchrun."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

# Each takes two matrices of 6 rows and 8 columns.
EXPRESSIONS = {
    "fill": lambda x, y: [torch.full_like(x, 2.5), torch.ones_like(x, dtype=torch.long), x[:, 1:].fill_(3)],
    "arange": lambda x, y: [torch.arange(2, 20, 3, device=x.device), torch.arange(0.5, 4, 0.25, device=x.device)],
    "copy": lambda x, y: [x.t().contiguous(), (9 * x).long(), x.t()[1:].double(), x.bfloat16(), x.bfloat16().float()],
    "add": lambda x, y: [x + y, x - y[0], x + 1, 1 - x, x.add(y, alpha=3), x + y.double(), x.t()[1:] + y[:, 0].long()],
    "multiply": lambda x, y: [x * y, 2 * x, x[1:, 1:] * 3, x / y, x / 2, 2 / x, x.bfloat16() * 2],
    "three inputs": lambda x, y: [x.addcmul(x, y, value=2), x.addcdiv(x, y, value=2), x.lerp(y, 0.3)],
    "integers": lambda x, y: [(9 * x).long() // 2, (9 * x).int() % 4, (9 * x).long().sum(), (9 * x).long() + 1],
    "powers": lambda x, y: [x**2, x**3, x**-2, x.abs() ** 1.5, x.abs().sqrt(), x.abs().rsqrt()],
    "functions": lambda x, y: [-x, x.sign(), x.exp(), x.abs().log(), x.sin(), x.cos()],
    "rounding": lambda x, y: [x.ceil(), x.floor(), x.round()],
    "indexing": lambda x, y: [x[y.argmax(0) - 3], x[y > 0], (x > 0).nonzero(), x.index_put_((y.argmax(0)[:1],), y[0])],
    "few embeddings": lambda x, y: with_gradient(lambda x: F.embedding(y.argmax(0), x, padding_idx=1), x),
    "many embeddings": lambda x, y: with_gradient(lambda x: F.embedding(y.argmax(0).repeat(5), x), x),
    "compare": lambda x, y: [x == y, x != 0, x > y, x <= y, x >= 0.5, x < 0.5, x.isfinite(), (x > 0).logical_not()],
    "masks": lambda x, y: [(x > 0) & (y > 0), (x > 0) | (y > 0), x.where(y > 0, y), x.masked_fill(y > 0, 7)],
    "limits": lambda x, y: [x.clamp(min=0.1), x.clamp(max=0.1), x.clamp(-0.1, 0.1), x.maximum(y), x.minimum(y)],
    "sums": lambda x, y: [x.sum(), x.sum(0), x.t().sum(0), x.mean(), x.mean(1), x.norm(), x.norm(1), x.norm(3, dim=0)],
    "extremes": lambda x, y: [x.max(), x.min(), x.argmax(1), *x.max(1), (x > 1).any(0), (x > -1).all(1)],
    "variance": lambda x, y: [x.var(), x.std(0), *torch.var_mean(x, 1)],
    "products": lambda x, y: [x @ y.t(), x.t() @ y, x @ y[0], y[:, 0] @ x, x.view(2, 3, 8) @ y.view(2, 8, 3)],
    "dot product": lambda x, y: [x[:, 0] @ y[:, 1]],
    "bfloat16 product": lambda x, y: [x.bfloat16() @ y.bfloat16().t()],
    "cat": lambda x, y: [torch.cat([x, y]), torch.cat([x[0, 1:], y[0]]), torch.cat([x, y], 1), torch.stack([x, y], 2)],
    "cat of views": lambda x, y: [torch.cat([x[:, 1:], y[:, :3]], 1), torch.stack([x.sum(), y.sum()])],
    "chunks": lambda x, y: [torch._chunk_cat([x[1:], y], 0, 2), widened_chunks(x, y), *split(x)],
    "lists": lambda x, y: [*torch._foreach_norm([x, y]), *torch._foreach_div([x, y], 3), *copies(x, y)],
    "softmax": lambda x, y: with_gradient(lambda x: x.softmax(1) * y, x),
    "mean squared error": lambda x, y: with_gradient(lambda x: F.mse_loss(x, y), x),
    "logistic loss": lambda x, y: with_gradient(lambda x: F.binary_cross_entropy_with_logits(x, y.sigmoid()), x),
    "cross entropy": lambda x, y: with_gradient(lambda x: F.cross_entropy(x, y.argmax(1), ignore_index=2), x),
}
LAYERS = [nn.ReLU(), nn.LeakyReLU(0.2), nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.GELU()]
OPTIMIZERS = {
    "SGD": lambda weights, **more: torch.optim.SGD(weights, lr=0.1, momentum=0.9, weight_decay=0.01, **more),
    "AdamW": lambda weights, **more: torch.optim.AdamW(weights, lr=0.01, eps=1e-3, **more),
}


def split(x):
    halves = [x.new_empty(6, 3), x.new_empty(6, 5)]
    torch.split_with_sizes_copy(x, [3, 5], dim=1, out=halves)
    return halves


def widened_chunks(x, y):
    return torch._chunk_cat([x[1:].bfloat16(), y.bfloat16()], 0, 2, out=x.new_empty(2, 48))


def copies(x, y):
    same_type = [torch.empty_like(x), torch.empty_like(y)]
    other_type = [torch.empty_like(x, dtype=torch.bfloat16)]
    torch._foreach_copy_(same_type, [x, y])
    torch._foreach_copy_(other_type, [x])
    return same_type + other_type


def with_gradient(function, x):
    result = function(x.requires_grad_())
    return [result, *torch.autograd.grad(result.sum(), x)]


def evaluate(expression, device):
    torch.manual_seed(0)
    return expression(torch.randn(6, 8).to(device), torch.randn(6, 8).to(device))


def train(make_optimizer, device, foreach):
    torch.manual_seed(0)
    layers = [part for layer in LAYERS for part in (nn.Linear(16, 16), layer, nn.LayerNorm(16))]
    model = nn.Sequential(*layers).to(device)
    optimizer = make_optimizer(model.parameters(), foreach=foreach)
    for data, target in torch.randn(3, 2, 8, 16).to(device):
        optimizer.zero_grad(set_to_none=False)
        F.mse_loss(model(data), target).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach)
        optimizer.step()
    return list(model.parameters())


def check_random_numbers():
    """They can't be a CPU's, so their statistics are checked, and that the seed decides them."""
    count = 20_000
    torch.manual_seed(0)
    first = torch.randn(count, device="cuda")
    assert not first.cpu().equal(torch.randn(count, device="cuda").cpu())
    torch.manual_seed(0)
    assert first.cpu().equal(torch.randn(count, device="cuda").cpu())

    ones = torch.ones(count, device="cuda", requires_grad=True)
    dropped = F.dropout(ones, 0.2)
    assert torch.autograd.grad(dropped.sum(), ones)[0].cpu().equal(dropped.cpu())
    for numbers, mean, deviation in [
        (torch.empty(count, device="cuda").normal_(3, 0.5), 3, 0.5),
        (torch.empty(count, 2, 3, device="cuda")[:, :, 1:].uniform_(2, 5), 3.5, 3 / 12**0.5),
        (torch.randint(4, 6, (count,), device="cuda"), 4.5, 0.5),
        (dropped, 1, 0.5),
        (F.dropout(torch.ones(count, 4, device="cuda")[1:, 1:], 0.2), 1, 0.5),
    ]:
        numbers = numbers.detach().cpu().float()
        assert abs(numbers.mean() - mean) < 0.03 and abs(numbers.std() - deviation) < 0.03, numbers


def differences(name, ours, theirs):
    for number, (our, their) in enumerate(zip(ours, theirs, strict=True)):
        tolerance = 0.02 if their.dtype == torch.bfloat16 else 1e-4
        try:
            torch.testing.assert_close(our.cpu(), their, rtol=tolerance, atol=tolerance)
        except AssertionError as error:
            yield f"{name}, result {number}: {error}"


def main():
    wrong = []
    for name, expression in EXPRESSIONS.items():
        wrong += differences(name, evaluate(expression, "cuda"), evaluate(expression, "cpu"))
    for name, make_optimizer in OPTIMIZERS.items():
        expected = train(make_optimizer, "cpu", foreach=False)
        for foreach in (False, True):
            wrong += differences(f"{name} with foreach={foreach}", train(make_optimizer, "cuda", foreach), expected)
    if wrong:
        sys.exit("\n".join(wrong))
    check_random_numbers()
    assert str(torch.tensor([1.5, 0.0]).cuda()) == "tensor([1.5000, 0.0000], device='cuda:0')"
    assert torch.ones(1).pin_memory().is_pinned()
    print("All kernels agree.")


main()
