"""Megatron-Core, under ndtimeline's names."""

from __future__ import annotations

import collections
import contextlib
import sys
from typing import Any

from .. import _steps
from .._api import warn
from .._imports import Hooks
from .._spans import NOTHING, Span, span, tag
from .wrapping import Arguments, wrap

POSITIONS = {
    "tp": "tensor_model_parallel",
    "pp": "pipeline_model_parallel",
    "dp": "data_parallel",
    "cp": "context_parallel",
    "ep": "expert_model_parallel",
}
# By whether it sends forward, receives forward, sends backward and receives backward.
TRANSFERS = {
    (1, 0, 0, 0): "forward-send",
    (0, 1, 0, 0): "forward-recv",
    (0, 0, 1, 0): "backward-send",
    (0, 0, 0, 1): "backward-recv",
    (1, 0, 0, 1): "forward-send-backward-recv",
    (0, 1, 1, 0): "backward-send-forward-recv",
    (1, 1, 0, 0): "forward-send-forward-recv",
    (0, 0, 1, 1): "backward-send-backward-recv",
}

# The span of a forward and a backward pass that run as one.
COMBINED = "forward-backward-compute"

_position: dict[str, object] = {}
# In this step: how many microbatches each chunk of the model has had, and the tags of each output that awaits its backward pass.
_microbatches: collections.Counter[int] = collections.Counter()
_outputs: dict[int, dict[str, Any]] = {}


def _label() -> None:
    state, position = sys.modules.get("megatron.core.parallel_state"), {}
    for label, words in POSITIONS.items():
        # A job with process groups of its own has none of these.
        with contextlib.suppress(Exception):
            position[label] = int(getattr(state, f"get_{words}_rank")())
    if position != _position:
        _position.update(position)
        tag(**position)


def _iteration() -> int | None:
    """Megatron-LM's number for it, which goes on from a checkpoint."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    done = getattr(arguments, "curr_iteration", None)
    return done + 1 if isinstance(done, int) else None


def _schedule(arguments: Arguments) -> Span:
    _microbatches.clear()
    _outputs.clear()
    _label()
    if arguments.get("forward_only"):
        return span("evaluation")
    _steps.begin(_steps.FRAMEWORK, _iteration())
    return span("forward-backward")


def _identity(output: Any) -> int:
    while isinstance(output, (list, tuple)):
        output = output[0]
    return id(output)


def _next_microbatch(model: object) -> dict[str, Any]:
    _microbatches[id(model)] += 1
    return {"microbatch": _microbatches[id(model)] - 1, "chunk": list(_microbatches).index(id(model))}


def _forward(arguments: Arguments) -> Span:
    tags = arguments["cclscope"] = _next_microbatch(arguments["model"])
    # Such a job comes here only to evaluate. The report must not take those passes for its stages' whole work.
    is_combined = getattr(arguments.get("config"), "overlap_moe_expert_parallel_comm", False)
    return span(COMBINED if is_combined else "forward-compute", **tags)


def _combined(arguments: Arguments) -> Span:
    warn(
        "overlap_moe_expert_parallel_comm interleaves one microbatch's forward pass with another's backward pass, "
        f"so the two share one {COMBINED} span, and the stages' times and bubbles are unknown"
    )
    tags = {}
    if arguments["f_model"] is not None:
        arguments["cclscope"] = _next_microbatch(arguments["f_model"])
        tags.update(arguments["cclscope"])
    if arguments["b_model"] is not None:
        awaited = _outputs.pop(_identity(arguments["b_output_tensor"]), {})
        tags.update({f"backward_{name}": value for name, value in awaited.items()})
    return span(COMBINED, **tags)


def _forwarded(arguments: Arguments, output: Any) -> None:
    _outputs[_identity(output)] = arguments.get("cclscope", {})


def _backward(arguments: Arguments) -> Span:
    return span("backward-compute", **_outputs.pop(_identity(arguments.get("output_tensor")), {}))


def _transfer(arguments: Arguments) -> Span:
    parts = (
        arguments["tensor_send_next"] is not None,
        arguments["recv_prev"],
        arguments["tensor_send_prev"] is not None,
        arguments["recv_next"],
    )
    ways = tuple(int(bool(part)) for part in parts)
    name = next(
        (name for known, name in TRANSFERS.items() if known == ways), "forward-backward-send-forward-backward-recv"
    )
    return span(name) if any(ways) else NOTHING


def _gradients(arguments: Arguments) -> Span:
    config = arguments["self"].ddp_config
    if not config.use_distributed_optimizer:
        return span("grad-all-reduce")
    return span("grads-reduce-scatter" + ("" if config.overlap_grad_reduce else "-nonoverlapping"))


def _parameters(arguments: Arguments) -> Span:
    overlaps = arguments["self"].ddp_config.overlap_param_gather and not arguments.get("force_sync")
    return span("params-all-gather" + ("" if overlaps else "-nonoverlapping"))


def _schedules(module: Any) -> None:
    names = "forward_backward_no_pipelining forward_backward_pipelining_with_interleaving forward_backward_pipelining_without_interleaving"
    wrap(module, names, "forward-backward", _schedule)
    wrap(module, "forward_step", "forward-compute", _forward, _forwarded)
    wrap(module, "backward_step backward_step_multimodule", "backward-compute", _backward)


def _finalization(module: Any) -> None:
    wrap(module, "_allreduce_embedding_grad _allreduce_embedding_grads", "embedding-grads-all-reduce")
    wrap(module, "_allreduce_non_tensor_model_parallel_grads _allreduce_layernorm_grads", "layernorm-grads-all-reduce")


def _buffers(module: Any) -> None:
    wrap(module, "*.start_grad_sync", "grads-reduce-scatter", _gradients)
    wrap(module, "*.start_param_sync", "params-all-gather", _parameters)


def _copies(module: Any) -> None:
    wrap(module, "*._copy_model_grads_to_main_grads", "optimizer-copy-to-main-grad")
    wrap(module, "*._copy_main_params_to_model_params", "optimizer-copy-main-to-model-params")


def _optimizers(module: Any) -> None:
    wrap(module, "*.step", "optimizer")
    wrap(module, "*.clip_grad_norm clip_grad_by_total_norm_fp32", "optimizer-clip-main-grad")
    _copies(module)


def _core(module: Any) -> None:
    import importlib.resources

    for name in _MODULES:
        if not importlib.resources.files(module).joinpath(name.replace(".", "/") + ".py").is_file():
            warn(f"the hooks for megatron.core.{name} are left out: this version has no such module")


_MODULES: Hooks = {
    "pipeline_parallel.schedules": _schedules,
    "pipeline_parallel.p2p_communication": lambda module: wrap(
        module, "*._communicate _communicate", "forward-send and the like", _transfer
    ),
    "distributed.finalize_model_grads": _finalization,
    "distributed.param_and_grad_buffer": _buffers,
    "optimizer.optimizer": _optimizers,
    "optimizer.distrib_optimizer": _copies,
}
# Only newer versions have these, so nothing is missed without them.
_OPTIONAL_MODULES: Hooks = {
    # Once these have captured their graph, they no longer call the functions that are hooked above.
    "full_cuda_graph": lambda module: wrap(module, "FullCudaGraphWrapper.__call__", "forward-backward", _schedule),
    "optimizer.optimizer_cuda_graph": lambda module: wrap(module, "OptimizerCudaGraphWrapper.__call__", "optimizer"),
    "pipeline_parallel.combined_1f1b": lambda module: wrap(
        module, "combined_forward_backward_step", COMBINED, _combined, _forwarded
    ),
}
HOOKS: Hooks = {
    "megatron.core": _core,
    **{f"megatron.core.{name}": hook for name, hook in {**_MODULES, **_OPTIONAL_MODULES}.items()},
}
