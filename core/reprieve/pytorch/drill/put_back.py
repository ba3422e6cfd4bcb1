"""Keeps a variable's value at a stop, and puts it back into the resumed script.

This serves only a drill's trials. A value that cannot be kept or put back is left as it is, and the
trial then confirms nothing.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import random
import sys
from collections.abc import Container, MutableMapping
from types import CodeType, FrameType
from typing import Any

import attrs
import torch

from reprieve.pytorch.script import values
from reprieve.pytorch.script.expressions import GLOBAL, LOCAL, Path
from reprieve.pytorch.script.losses import Loss, RestartedLoop
from reprieve.pytorch.script.scope import Scope
from reprieve.pytorch.state import objects

_MAX_DEPTH = 8
_PREFIX_BYTES = 4  # An instruction with a large argument starts with up to two prefixes.


@attrs.frozen
class _Snapshot:
    """`kind` is "untouched", "state_dict", "attributes", "torch generator" or "value"."""

    kind: str
    content: Any = None


@attrs.frozen(kw_only=True)
class Kept:
    path: Path
    snapshot: bytes
    is_in_place: bool
    code: tuple[str, str, int] | None = None  # The function whose loop carries it.
    head: int = 0
    line: int = 0
    is_index: bool = False  # Whether it is the loop's count, which is to go on from its value.

    def restore(self, scope: Scope, local_variables: MutableMapping[str, Any]) -> None:
        with contextlib.suppress(Exception):
            live = scope.value(self.path) if self.is_in_place else values.MISSING
            value = _filled(live, pickle.loads(self.snapshot))
            if value is not live:
                _bind(scope, local_variables, self.path, value)


def of_loss(loss: Loss, value: object, restored: Container[object]) -> Kept | None:
    is_index = isinstance(loss, RestartedLoop)
    path = loss.index if isinstance(loss, RestartedLoop) else loss.path
    how = getattr(loss, "how", "rebound")
    if path is None or (snapshot := _pickled(value, restored if how == "in place" else ())) is None:
        return None
    return Kept(
        path=path,
        snapshot=snapshot,
        is_in_place=how != "rebound",
        code=_identity(loss.origin.code),
        head=loss.origin.head,
        line=loss.origin.line,
        is_index=is_index,
    )


def of_path(scope: Scope, path: Path, restored: Container[object]) -> Kept | None:
    snapshot = _pickled(scope.value(path), restored)
    return None if snapshot is None else Kept(path=path, snapshot=snapshot, is_in_place=True)


def _identity(code: CodeType) -> tuple[str, str, int]:
    return code.co_filename, code.co_name, code.co_firstlineno


def _pickled(value: object, restored: Container[object]) -> bytes | None:
    if value is not values.MISSING:
        with contextlib.suppress(Exception):
            return pickle.dumps(_snapshot(value, restored, 0))
    return None


def _snapshot(value: Any, restored: Container[object], depth: int) -> _Snapshot:
    if value in restored or values.is_code(value) or values.belongs_to_process(value):
        return _Snapshot("untouched")
    if objects.is_stateful(value):
        return _Snapshot("state_dict", value.state_dict())
    if isinstance(value, torch.Generator):
        return _Snapshot("torch generator", value.get_state())
    is_data = isinstance(value, (*values.CONTAINERS, tuple)) or values.is_array(value)
    own = {} if is_data or objects.kind_of(value) else values.attributes(value)
    if not own or depth > _MAX_DEPTH:
        return _Snapshot("value", value)
    parts = {name: _snapshot(part, restored, depth + 1) for name, part in own.items()}
    return _Snapshot("attributes", parts)


def _filled(live: Any, snapshot: _Snapshot) -> Any:
    """Return `live` with the snapshot's content in it, or else a new value that has it."""
    kind, saved = snapshot.kind, snapshot.content
    if kind == "state_dict":
        live.load_state_dict(saved)
    elif kind == "torch generator":
        live.set_state(saved)
    elif kind == "attributes":
        for name, part in saved.items():
            old = values.part(live, "attribute", name)
            with contextlib.suppress(Exception):  # The part may be made only on its first use.
                if (new := _filled(old, part)) is not old:
                    object.__setattr__(live, name, new)
    elif kind == "value" and not (type(live) is type(saved) and _copy_into(live, saved)):
        return saved
    return live


def _copy_into(live: Any, saved: Any) -> bool:
    if values.is_array(live) and live.shape == saved.shape:
        with torch.no_grad():
            live[...] = saved
    elif isinstance(live, (list, collections.deque)):
        live.clear()
        live.extend(saved)
    elif isinstance(live, (dict, set)):
        live.clear()
        live.update(saved)
    elif isinstance(live, random.Random):
        live.setstate(saved.getstate())
    elif values.is_named(live, "numpy.Generator"):
        live.bit_generator.state = saved.bit_generator.state
    elif values.is_named(live, "numpy.RandomState"):
        live.set_state(saved.get_state())
    else:
        return False
    return True


def _bind(scope: Scope, local_variables: MutableMapping[str, Any], path: Path, value: Any) -> None:
    if not path.keys:
        homes = {LOCAL: local_variables, GLOBAL: scope.globals}
        home = homes[path.home] if path.home in homes else vars(sys.modules[path.home])
        home[path.root] = value
        return
    owner, (kind, key) = scope.value(path.prefix(-1)), path.keys[-1]
    if kind == "item":
        owner[key] = value
    elif kind == "attribute":
        setattr(owner, str(key), value)
    else:
        function = values.undecorated(owner)
        function.__closure__[function.__code__.co_freevars.index(key)].cell_contents = value


def at_loop_heads(kept: list[Kept], own_package: str) -> None:
    """Put each value back when the script first comes to the loop that carries it."""
    tracer = _Tracer(kept, own_package)
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        frame.f_trace = tracer.on_call(frame)
        frame = frame.f_back
    sys.settrace(tracer.on_call)


class _Tracer:
    """Only a trace function can set a function's locals, and it gets to run at any instruction."""

    def __init__(self, kept: list[Kept], own_package: str) -> None:
        self._pending, self._own_package = list(kept), own_package
        self._drawing: list[Kept] = []  # The counts whose loops have just drawn an item.
        self._shifts: dict[Kept, tuple[int, int]] = {}  # The last count, and what is added to it.

    def on_call(self, frame: FrameType, *_: object) -> Any:
        if not any(each.code == _identity(frame.f_code) for each in self._pending):
            return None
        frame.f_trace = self._on_event
        frame.f_trace_opcodes = True
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        own = [each for each in self._pending if each.code == _identity(frame.f_code)]
        arrived = [each for each in own if 0 <= frame.f_lasti - each.head <= _PREFIX_BYTES]
        drawn = [
            e for e in own if e in self._drawing and event == "line" and frame.f_lineno != e.line
        ]
        if arrived or drawn:
            scope = Scope(frame, self._own_package)
            local_variables = frame.f_locals
            for each in arrived:
                if not each.is_index:
                    each.restore(scope, local_variables)
                    self._pending.remove(each)
                elif each not in self._drawing:
                    self._drawing.append(each)
            for each in drawn:
                self._shift(each, scope, local_variables)
        if not self._pending:
            sys.settrace(None)
        return self._on_event

    def _shift(self, kept: Kept, scope: Scope, local_variables: MutableMapping[str, Any]) -> None:
        self._drawing.remove(kept)
        count = scope.value(kept.path)
        if type(count) is int and kept not in self._shifts:
            self._shifts[kept] = count - 1, pickle.loads(kept.snapshot).content + 1 - count
        last, shift = self._shifts.get(kept, (0, 0))
        if type(count) is not int or count != last + 1:  # The interrupted pass is over.
            self._pending.remove(kept)
            return
        self._shifts[kept] = count, shift
        _bind(scope, local_variables, kept.path, count + shift)
