"""Saves the plain attributes that a module changes while it trains.

Lightning tells its users to collect an epoch's outputs in a list on the module, and saves no such
list. Only attributes that have changed are saved, so that a setting which the user edits between
two attempts takes effect.

A change is found by content. A tensor's address does not show a write in place, and its version
counter misses writes through `.data`, through NumPy and under `inference_mode`. The contents are
read when training starts and when the state is captured, and never in an ordinary step.

A restore rebuilds the references as well as the values. The *originals* are the tensors, arrays and
containers that the attributes held when training started, and each attempt makes them anew. Where
a saved value was still an original, the resumed attempt's original is filled in place, so that a
reference which the script or an optimizer holds stays valid. Any other value replaces what is
there. Filling in place would then be wrong: after `self.best = deepcopy(self.best)`, for example,
the original may still be a view of the model's weights.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch

from reprieve.errors import ReprieveError
from reprieve.pytorch.adapter_support.state import is_saveable
from reprieve.pytorch.state import dtensor
from reprieve.pytorch.state.encode import Encoder, is_plain
from reprieve.pytorch.state.fingerprint import fingerprint
from reprieve.pytorch.state.objects import is_array
from reprieve.util.log import log

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_SEQUENCES = (list, tuple, collections.deque)
_MUTABLE_CONTAINERS = (list, dict, set, bytearray, collections.deque)

# Maps the path of a saved value to the path that it had as an original, such as "totals['loss']",
# and to whether it still had the original's memory. This is stored in checkpoints.
Origins = Mapping[str, tuple[str, bool]]


@attrs.frozen(eq=False)
class _Original:
    path: str
    value: Any  # Holding the object also keeps its id from being reused.
    storage: object = None  # A tensor's memory, which an assignment to `.data` replaces.
    is_parameter: bool = False


@attrs.frozen(eq=False)
class _Contents:
    """What an attribute holds at one moment. No tensor is copied."""

    objects: list[Any]  # The value and everything inside it.
    summary: list[Any]  # What the identities of the objects do not show, such as checksums.

    def matches(self, other: _Contents) -> bool:
        return (
            len(self.objects) == len(other.objects)
            and all(map(_is_same, self.objects, other.objects))
            and self.summary == other.summary
        )


class AttributeTracker:
    """Finds, captures and restores the public attributes of a module that training changes.

    Parameters, buffers and submodules are no such attributes, and neither is anything callable.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._baselines: dict[str, _Contents] = {}
        self._originals: dict[str, list[_Original]] = {}  # These are listed by attribute.
        self._parameters: dict[int, _Original] = {}
        # An attribute stays here even if it changes back, and its contents are not read again.
        self._changed: set[str] = set()
        self._warned: set[str] = set()

    def take_baseline(self) -> None:
        """Take the attributes' present contents as what every attempt starts with.

        An attribute in which `find_changes` has already found a change stays changed.
        """
        self._parameters = {
            id(parameter): _Original(f"parameter {name}", parameter, is_parameter=True)
            for name, parameter in self._module.named_parameters()
        }
        self._baselines = {}
        for name, value in self._attributes().items():
            if name not in self._changed:
                self._baselines[name] = self._contents_of(value)
                self._originals[name] = [
                    _Original(path, item, _storage_of(item))
                    for path, item in _walk(value, name)
                    if _can_be_filled(item) and id(item) not in self._parameters
                ]

    def find_changes(self) -> None:
        """Compare the attributes with the baseline, and save those that differ from now on."""
        for name, value in self._attributes().items():
            if name in self._changed:
                continue
            baseline = self._baselines.get(name)
            if baseline is None or not baseline.matches(self._contents_of(value)):
                self._changed.add(name)

    def capture(self) -> tuple[dict[str, Any], Origins]:
        """Return the attributes that have changed, and their origins. `restore` needs both."""
        self.find_changes()
        values = {}
        for name, value in self._attributes().items():
            if name not in self._changed:
                continue
            if is_saveable(value):
                values[name] = value
            elif name not in self._warned:
                self._warned.add(name)
                log.warning(
                    "the module's attribute %r has changed, and holds what cannot be saved; if a "
                    "resume needs it, keep its contents through on_save_checkpoint",
                    name,
                )
        return values, self._origins_of(values)

    def restore(self, values: Mapping[str, Any], origins: Origins) -> None:
        """Put back what `capture` returned in an earlier attempt. Take the baseline first."""
        originals = {original.path: original for original in self._all_originals()}
        restorer = _Restorer(originals, origins)
        for name, value in values.items():
            restorer.fill_arrays(value, name)
        for name, value in values.items():
            vars(self._module)[name] = restorer.rebuild(value, name)
        self._changed.update(values)

    def _attributes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self._module).items()
            if not name.startswith("_") and name != "training" and not callable(value)
        }

    def _all_originals(self) -> Iterator[_Original]:
        yield from self._parameters.values()
        for originals in self._originals.values():
            yield from originals

    def _origins_of(self, values: Mapping[str, Any]) -> Origins:
        if not values:
            return {}
        by_id = {id(original.value): original for original in self._all_originals()}
        origins = {}
        for name, value in values.items():
            for path, item in _walk(value, name):
                if original := by_id.get(id(item)):
                    same_memory = original.is_parameter or _storage_of(item) is original.storage
                    origins[path] = (original.path, same_memory)
        return origins

    def _contents_of(self, value: Any) -> _Contents:
        objects = [item for _, item in _walk(value, "")]
        summary: list[Any] = []
        arrays = []
        for item in objects:
            if type(item) in _SCALARS:
                continue
            if isinstance(item, (dict, *_SEQUENCES)):
                summary.append(len(item))
            elif isinstance(item, (set, bytearray)):
                summary.append(item.copy())
            # A parameter is saved with the model, so a list of parameters need not be.
            elif _is_array(item) and id(item) not in self._parameters:
                arrays.append(item)
        return _Contents(objects, summary + _checksums(arrays))


class _Restorer:
    """Puts one set of saved attributes back. `fill_arrays` sees all of them before `rebuild`."""

    def __init__(self, originals: Mapping[str, _Original], origins: Origins) -> None:
        self._originals = originals
        self._origins = origins
        self._filled: dict[str, Any] = {}  # The tensor or array that belongs at each path.
        # Tensors that shared their memory are loaded as one. This maps the id of such a tensor to
        # the original that it went into, so that they go on sharing.
        self._tied: dict[int, torch.Tensor] = {}

    def _original_of(self, path: str) -> _Original | None:
        """Return None for a value that was no original, or if the script no longer makes it."""
        if path not in self._origins:
            return None
        return self._originals.get(self._origins[path][0])

    def fill_arrays(self, value: Any, name: str) -> None:
        """Copy the saved tensors and NumPy arrays in `value` into their originals."""
        for path, saved in _walk(value, name):
            original = self._original_of(path)
            if original is None:
                continue
            live = original.value
            if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
                if not original.is_parameter:
                    _fill_tensor(live, saved, same_memory=self._origins[path][1])
                self._filled[path] = self._tied[id(saved)] = live
            elif is_array(live) and is_array(saved) and _has_same_form(live, saved):
                # A read-only view can have changed only through the array that it is a view of.
                if live.flags.writeable:
                    live[...] = saved
                self._filled[path] = live

    def rebuild(self, saved: Any, path: str) -> Any:
        """Return what belongs at `path`: `saved`, with the originals back in their places."""
        if path in self._filled:
            return self._filled[path]
        if id(saved) in self._tied:
            return self._tied[id(saved)].detach()
        items = [self.rebuild(item, path + label) for label, item in _children(saved)]
        if isinstance(saved, tuple):
            return tuple(items)
        if not isinstance(saved, _MUTABLE_CONTAINERS):
            return saved
        original = self._original_of(path)
        container: Any = saved
        if original is not None and type(original.value) is type(saved):
            container = original.value
        if isinstance(saved, (set, bytearray)):
            items = list(saved)
        _refill(container, items)
        return container


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a container holds, each with its part of a path. A dict's keys are included."""
    if isinstance(value, _SEQUENCES):
        for index, item in enumerate(value):
            yield f"[{index}]", item
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f".keys()[{index}]", key
            # A key may be a parameter, whose repr is slow and changes with its contents.
            yield f"[{key!r}]" if type(key) in _SCALARS else f".values()[{index}]", item


def _walk(value: Any, path: str, parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield `value` and everything inside it, each with its path."""
    yield path, value
    if id(value) in parents:  # The container holds itself.
        return
    for label, item in _children(value):
        if type(item) in _SCALARS:
            yield path + label, item
        else:
            yield from _walk(item, path + label, (*parents, id(value)))


def _is_same(one: Any, other: Any) -> bool:
    """Compare numbers and text by value, and anything else by identity."""
    if one is other:
        return True
    return type(one) is type(other) and type(one) in _SCALARS and bool(one == other)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_array(value)


def _can_be_filled(value: Any) -> bool:
    return isinstance(value, _MUTABLE_CONTAINERS) or is_array(value) or _is_dense(value)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(dtensor.local(value))


def _storage_of(value: Any) -> object:
    return dtensor.local(value).untyped_storage() if _is_dense(value) else None


def _has_same_form(one: Any, other: Any) -> bool:
    return bool(one.shape == other.shape and one.dtype == other.dtype)


def _checksums(arrays: list[Any]) -> list[Any]:
    """Return values that change whenever a shape, a dtype or the contents of an array does."""
    if not arrays:
        return []
    # The encoder takes sparse, quantized and NumPy arrays apart into dense tensors.
    encoder = Encoder()
    checksums = []
    for index, array in enumerate(arrays):
        with contextlib.suppress(ReprieveError):  # A meta tensor, for one, has no contents.
            checksums.append(encoder.encode(dtensor.local(array), (str(index),)))
    return [*checksums, fingerprint(encoder.tensors)]


def _fill_tensor(live: torch.Tensor, saved: torch.Tensor, *, same_memory: bool) -> None:
    # A tensor that was made under inference_mode can be written to only under inference_mode.
    with torch.inference_mode(live.is_inference()):
        if not (same_memory and _has_same_form(live, saved)):
            live.data = saved.clone()
            return
        target = live.detach()
        # An expanded tensor repeats its elements, and torch refuses to write to them twice.
        for dimension, stride in enumerate(live.stride()):
            if stride == 0 and live.numel():
                target = target.narrow(dimension, 0, 1)
                saved = saved.narrow(dimension, 0, 1)
        target.copy_(saved)


def _refill(container: Any, items: list[Any]) -> None:
    """Replace what a container holds. For a dict, `items` has keys and values in turn."""
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
