"""Finds the live objects in a state, picks a handler for each, and takes their state out."""

from __future__ import annotations

import abc
import collections
import functools
import itertools
import operator
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch

from reprieve.checkpoint.tree import MAX_DEPTH, Codec, ObjectState, is_encodable_container
from reprieve.errors import describe
from reprieve.event import Finding
from reprieve.pytorch import inexact
from reprieve.pytorch.attributes import access, rules
from reprieve.pytorch.state import collation, records, roundtrip
from reprieve.pytorch.state.deepspeed import engines
from reprieve.pytorch.state.deepspeed.handler import handler_of as deepspeed_handler_of
from reprieve.pytorch.state.encode import is_array
from reprieve.pytorch.state.handler import Change, Counterpart, Planning, StateHandler
from reprieve.pytorch.state.modules import ModuleHandler
from reprieve.pytorch.state.optimizers import OptimizerHandler
from reprieve.pytorch.state.wrappers import unwrap
from reprieve.util.caching import per_class

__all__ = ["is_array", "unwrap"]

Keys = tuple[Any, ...]  # The keys and indices that lead from the top of the state to a value.
SEQUENCES = (list, tuple, collections.deque)
PLAIN_OBJECT = "plain object"
# The tensors in a longer container are not told apart.
MAX_FOLLOWED_ITEMS = 1000
_KEYED_BY_TENSORS = "has tensors as keys, which come back as copies and not as the live ones"
_KEY_BY_NAMES = "use the names from named_parameters() in their place"


class StateWithLiveTensors(abc.ABC):
    """A framework's state that can show a load the live tensors and optimizers inside it."""

    @abc.abstractmethod
    def live_state(self) -> Any:
        """Return them nested as in its `state_dict`. Other entries may be left out."""

    @abc.abstractmethod
    def can_load_in_place(self) -> bool:
        """Whether a load may read straight into the live tensors.

        That is safe only if none of the user's code gets to see both the live and the saved ones.
        """


@attrs.frozen
class GeneratorHandler(StateHandler):
    kind: str
    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object]

    def capture(self, live: Any) -> Any:
        return self.get_state(live)

    def plan(self, live: Any, state: Any, path: str, planning: Planning) -> Change:
        return functools.partial(self.set_state, live, state)


class StatefulHandler(StateHandler):
    """For any other object that has `state_dict` and `load_state_dict`."""

    kind = "object"

    def capture(self, live: Any) -> Any:
        state = live.state_dict()
        parts = [state, *state.values()] if type(state) is dict else [state]
        # Such an object may go by the order of the keys alone, so it is not refused.
        if any(map(has_tensors_as_keys, parts[:MAX_FOLLOWED_ITEMS])):
            problem = f"the state_dict of {type(live).__name__} {_KEYED_BY_TENSORS}"
            inexact.warn(Finding("state", problem, _KEY_BY_NAMES))
        return state

    def counterpart(self, live: Any, state: Any, *, has_shards: bool) -> Counterpart | None:
        if isinstance(live, StateWithLiveTensors):
            return Counterpart(live.live_state(), state, live.can_load_in_place())
        # A user's object is asked for its `state_dict` only if it may have DTensors to lay out.
        return Counterpart(live.state_dict(), state, in_place=False) if has_shards else None

    def plan(self, live: Any, state: Any, path: str, planning: Planning) -> Change:
        # An adapter's state is complete only once its framework's loop is under way, so a round
        # trip could not check it now.
        if type(live).__module__.startswith("reprieve"):
            return functools.partial(live.load_state_dict, state)
        return lambda: planning.check_later(path, roundtrip.load(live, state))


class PlainObjectHandler(StateHandler):
    """For an object that has only attributes. Those are saved apart, as every object's are."""

    kind = PLAIN_OBJECT

    def capture(self, live: Any) -> Any:
        return {"type": type(live).__name__}

    def plan(self, live: Any, state: Any, path: str, planning: Planning) -> Change:
        return lambda: None


_MODULE, _OPTIMIZER = ModuleHandler(), OptimizerHandler()
_STATEFUL, _PLAIN = StatefulHandler(), PlainObjectHandler()
_TORCH_GENERATOR = GeneratorHandler(
    "torch generator", lambda live: live.get_state(), lambda live, state: live.set_state(state)
)
_PYTHON_GENERATOR = GeneratorHandler(
    "Python generator", lambda live: live.getstate(), lambda live, state: live.setstate(state)
)
_NUMPY_GENERATOR = GeneratorHandler(
    "NumPy generator",
    lambda live: live.bit_generator.state,
    lambda live, state: setattr(live.bit_generator, "state", state),
)
_RANDOM_STATE = GeneratorHandler(
    "NumPy RandomState",
    lambda live: live.get_state(legacy=False),
    lambda live, state: live.set_state(state),
)


@per_class
def _handler_for_type(kind: type) -> StateHandler | None:
    handlers: list[tuple[type, StateHandler]] = [
        (torch.nn.Module, _MODULE),
        (torch.optim.Optimizer, _OPTIMIZER),
        (torch.Generator, _TORCH_GENERATOR),
        (random.Random, _PYTHON_GENERATOR),
    ]
    if numpy_random := sys.modules.get("numpy.random"):
        handlers.append((numpy_random.Generator, _NUMPY_GENERATOR))
        handlers.append((numpy_random.RandomState, _RANDOM_STATE))
    return next((handler for base, handler in handlers if issubclass(kind, base)), None)


@per_class
def is_data_type(kind: type) -> bool:
    """Whether `kind` is that of a number, a text, a tensor or an array."""
    is_numpy = kind.__module__ == "numpy" and kind.__name__ == "ndarray"
    return rules.is_value_type(kind) or issubclass(kind, torch.Tensor) or is_numpy


def handler_of(value: object, in_place: Collection[int] = ()) -> StateHandler | None:
    """Return the handler of a live object, or None for data.

    A dataclass or a namespace that holds only data counts as data, unless `in_place` has its id.
    """
    kind = type(value)
    if is_data_type(kind) or is_encodable_container(value):
        return None
    if engines.known and (handler := deepspeed_handler_of(value)):
        return handler
    if handler := _handler_for_type(kind):
        return handler
    if is_stateful(value):
        return _STATEFUL
    if records.is_record_type(kind):
        is_data = issubclass(kind, tuple) or (id(value) not in in_place and _is_data(value))
        return None if is_data else _PLAIN
    if rules.is_code(value) or rules.is_handle_type(kind) or isinstance(value, Iterator):
        return None
    return _PLAIN if access.has_attributes(kind) or isinstance(value, dict) else None


def _is_data(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if is_data_type(kind):
        return True
    if records.is_record_type(kind):
        value = records.fields_of(value)
    elif not is_encodable_container(value):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth < MAX_DEPTH and all(_is_data(item, depth + 1) for item in items)


def kind_of(value: object) -> str | None:
    """Return the kind of a live object, or None for plain data. Checkpoints store these words."""
    handler = handler_of(value)
    return handler.kind if handler else None


def is_stateful(value: object) -> bool:
    """Whether `value` is an instance that has `state_dict` and `load_state_dict`."""
    return not isinstance(value, type) and all(
        callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")
    )


def is_generator(value: object) -> bool:
    is_unseedable = isinstance(value, random.SystemRandom)
    return isinstance(_handler_for_type(type(value)), GeneratorHandler) and not is_unseedable


def is_plain_array(value: Any) -> bool:
    """Whether `value` is a NumPy array that a checkpoint can hold."""
    if not (is_array(value) and is_data_type(type(value))):
        return False
    return not (value.dtype.hasobject or value.dtype.names)


def items_of(value: Any) -> Collection[tuple[Any, Any]]:
    """Return the keys and items of a container of the state that may have objects inside."""
    is_sequence = type(value) in SEQUENCES or (
        isinstance(value, tuple) and records.is_record_type(type(value))
    )
    if not (is_sequence or (isinstance(value, dict) and is_encodable_container(value))):
        return ()
    # A history of a million numbers, or a replay buffer, is passed over at the speed of C.
    if len(value) > MAX_FOLLOWED_ITEMS and _containers_among_data(value) is not None:
        return ()
    if all(map(is_data_type, set(map(type, value if is_sequence else value.values())))):
        return ()
    return list(enumerate(value) if is_sequence else value.items())


def is_long_data(value: Any) -> bool:
    """Whether `value` is a long list or deque with no object in it."""
    is_long = type(value) in SEQUENCES and len(value) > MAX_FOLLOWED_ITEMS
    return is_long and _containers_among_data(value) is not None


def _containers_among_data(container: Any) -> list[list[Any]] | None:
    """Return the containers inside `container`, in groups, if there is only data in them all."""
    found: list[list[Any]] = []
    level: list[Collection[Any]] = [
        container.values() if isinstance(container, dict) else container
    ]
    for _ in range(collation.MOST_LEVELS + 1):
        groups = []
        for items in level:
            kinds = set(map(type, items))
            for kind in itertools.filterfalse(is_data_type, kinds):
                if not collation.is_row_type(kind):
                    return None
                is_alike = map(operator.is_, map(type, items), itertools.repeat(kind))
                rows = list(itertools.compress(items, is_alike) if len(kinds) > 1 else items)
                if kind is dict and _has_tensor(itertools.chain.from_iterable(rows)):
                    return None
                groups.append(rows)
        if not groups:
            return found
        found += groups
        level = []
        for rows in groups:
            if (values := collation.flattened(rows)) is None:
                return None
            level.append(values)
    return None


def find(state: Mapping[Any, Any], in_place: Collection[int] = ()) -> dict[Keys, object]:
    """Return the live objects in a state, at any depth of its containers."""
    found: dict[Keys, object] = {}

    def visit(value: object, keys: Keys) -> None:
        if handler_of(value, in_place):
            found[keys] = value
        elif len(keys) < MAX_DEPTH:
            for key, item in items_of(value):
                visit(item, (*keys, key))

    for key, value in state.items():
        visit(value, (key,))
    return found


def containers_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the containers in a state, at any depth."""
    items = value.items() if not depth else items_of(value)
    for _, item in items if depth < MAX_DEPTH else ():
        if is_encodable_container(item) or records.is_record_type(type(item)):
            yield item
            is_long = isinstance(item, (dict, *SEQUENCES)) and len(item) > MAX_FOLLOWED_ITEMS
            if is_long and (groups := _containers_among_data(item)) is not None:
                yield from itertools.chain.from_iterable(groups)
            else:
                yield from containers_in(item, depth + 1)


def tensors_in(value: Any, keys: Keys = ()) -> dict[Keys, Any]:
    """Return the tensors and arrays in a state, but not those in long containers or in objects."""
    if isinstance(value, torch.Tensor) or is_array(value):
        return {keys: value}
    is_mapping = isinstance(value, Mapping) and (not keys or is_encodable_container(value))
    if not (is_mapping or type(value) in SEQUENCES) or len(keys) >= MAX_DEPTH:
        return {}
    found: dict[Keys, Any] = {}
    if len(value) <= MAX_FOLLOWED_ITEMS:
        for key, item in value.items() if is_mapping else enumerate(value):
            found |= tensors_in(item, (*keys, key))
    return found


def lookup(state: Mapping[Any, Any], keys: Keys) -> Any:
    """Return the value at `keys`, or None if there is none."""
    value: Any = state
    for key in keys:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, SEQUENCES) and type(key) is int and key < len(value):
            value = value[key]
        else:
            return None
    return value


def path_of(keys: Keys) -> str:
    return "/".join(map(str, keys))


def capture(value: Any, path: tuple[str, ...], in_place: Collection[int] = ()) -> Any:
    """Return `value` with each live object replaced by its `ObjectState`."""
    if len(path) > MAX_DEPTH:
        raise Codec.too_deep(path)
    if handler := handler_of(value, in_place):
        try:
            return ObjectState(handler.kind, handler.capture(value))
        except Exception as error:
            raise Codec.refusal(path, f"cannot give its state: {describe(error)}") from error
    if has_tensors_as_keys(value):
        raise Codec.refusal(path, f"{_KEYED_BY_TENSORS}; {_KEY_BY_NAMES}")
    items = items_of(value)
    captured = {key: capture(item, (*path, str(key)), in_place) for key, item in items}
    if all(captured[key] is item for key, item in items):
        return value
    return with_items(value, captured)


def has_tensors_as_keys(value: object) -> bool:
    """A tensor is found in a dict or a set by its identity, which no checkpoint can hold."""
    return isinstance(value, (dict, set, frozenset)) and _has_tensor(value)


def _has_tensor(values: Iterable[object]) -> bool:
    return any(issubclass(kind, torch.Tensor) for kind in set(map(type, values)))


def with_items(container: Any, items: Mapping[Any, Any]) -> Any:
    """Return a container of the same type that has `items`, so that a Counter stays a Counter."""
    if isinstance(container, dict):
        copy = container.copy()
        for key, item in items.items():
            copy[key] = item
        # A module's `state_dict` keeps the versions of its submodules in an attribute.
        getattr(copy, "__dict__", {}).update(getattr(container, "__dict__", {}))
        return copy
    if isinstance(container, collections.deque):
        return collections.deque(items.values(), container.maxlen)
    if isinstance(container, tuple):
        return tuple.__new__(type(container), items.values())
    return list(items.values())
