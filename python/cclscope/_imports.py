"""Runs a function on a module as soon as it is imported, and so before others take names from it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from ._api import warn

Hooks = dict[str, Callable[[Any], None]]


def _apply(hooks: Hooks, name: str, module: ModuleType) -> None:
    try:
        hooks.pop(name)(module)
    except Exception as error:
        warn(f"the hooks for {name} don't fit this version: {error!r}")


class _Loader:
    def __init__(self, real: Any, hooks: Hooks) -> None:
        self._real, self._hooks = real, hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        if name in self._hooks:
            _apply(self._hooks, name, module)


class _Finder:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hooks or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking.discard(name)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return None
        spec.loader = _Loader(spec.loader, self._hooks)
        found: ModuleSpec = spec
        return found


def when_imported(hooks: Hooks) -> None:
    for name in [name for name in hooks if sys.modules.get(name)]:
        _apply(hooks, name, sys.modules[name])
    if hooks:
        sys.meta_path.insert(0, _Finder(hooks))
