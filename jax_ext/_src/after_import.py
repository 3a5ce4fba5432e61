"""Acts on an optional library once the program imports it, and not before."""

from collections.abc import Callable
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

Action = Callable[[types.ModuleType], None]


class _Watcher(importlib.abc.MetaPathFinder, importlib.abc.Loader):
  """Lets the other finders find one module, and stands in for its loader."""

  def __init__(self, name: str, action: Action) -> None:
    self._name, self._action = name, action
    self._searching = False

  def find_spec(
    self, name: str, path: Any = None, target: Any = None
  ) -> importlib.machinery.ModuleSpec | None:
    if name != self._name or self._searching:
      return None
    self._searching = True
    try:
      spec = importlib.util.find_spec(name)
    finally:
      self._searching = False
    if spec and spec.loader:
      self._loader, spec.loader = spec.loader, self
    return spec

  def exec_module(self, module: types.ModuleType) -> None:
    assert module.__spec__
    module.__spec__.loader = module.__loader__ = self._loader
    self._loader.exec_module(module)
    self._action(module)


def when_imported(name: str, action: Action) -> None:
  """Calls `action` on a module: now if it is loaded, and else when it is."""
  if module := sys.modules.get(name):
    action(module)
  else:
    sys.meta_path.insert(0, _Watcher(name, action))
