"""Takes apart what a loop goes over, such as `enumerate(tqdm(loader))`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType, GeneratorType
from typing import Any

import attrs

from reprieve.pytorch.script import values
from reprieve.pytorch.script.expressions import Call, Operation, Path
from reprieve.pytorch.script.place import Use

# These kinds of layer are Reprieve's own, and find their place after a resume.
GUARDED = ("loader", "loader.enumerate", "loader.cycle", "run.epochs")
_BUILT_IN = (enumerate, zip, range, itertools.islice, itertools.cycle, itertools.count)
_MAX_DEPTH = 8


@attrs.frozen
class Layer:
    """One iterable or wrapper. `kind` is one of `GUARDED`, the name of a built-in, or:

    generator  A generator of the script's, which runs `code`.
    data       A loader or a sequence that Reprieve knows nothing of.
    restored   An object of the state, which keeps its own place.
    """

    kind: str
    use: Use
    code: CodeType | None = None

    @property
    def call(self) -> Call | None:
        return self.use.expression if isinstance(self.use.expression, Call) else None


def layers(use: Use, depth: int = 0) -> Iterator[Layer]:
    """Yield the layers of an iterable, from the outside in."""
    expression, value = use.expression, use.value
    if depth > _MAX_DEPTH:
        return
    if values.is_guarded_loader(value):
        yield Layer("loader", use)
    elif isinstance(expression, Call):
        yield from _of_call(use, expression, depth + 1)
    elif isinstance(expression, Operation) and expression.name == "either":
        for operand in expression.operands:
            yield from layers(use.of(operand), depth + 1)
    elif value in use.place.restored and not values.is_array(value):
        yield Layer("restored", use)
    else:
        # The code tells more than the object does: it shows where a count starts from.
        is_lazy = (
            values.is_iterator(value) or type(value) is range or values.is_named(value, "tqdm.tqdm")
        )
        written: list[Layer] = []
        if isinstance(expression, Path) and (is_lazy or value is values.MISSING):
            for definition in use.place.definitions(expression, use.at):
                written += layers(definition, depth + 1)
        yield from written
        kinds = {layer.kind for layer in written}
        yield from (layer for layer in _of_object(use, value) if layer.kind not in kinds)


def _of_call(use: Use, call: Call, depth: int) -> Iterator[Layer]:
    place, name = use.place, call.name
    if place.is_run(call.receiver):
        yield Layer("run.epochs" if name == "epochs" else "loader", use)
        return
    if name == "len":
        return
    owner = list(layers(use.of(call.receiver), depth)) if call.receiver else []
    if name in ("cycle", "enumerate") and [layer.kind for layer in owner] == ["loader"]:
        yield Layer(f"loader.{name}", use)
        return
    function = place.scope.value(call.function)
    if function is values.MISSING and call.receiver:
        function = values.class_attribute(type(place.scope.value(call.receiver)), name)
    if function is range or name == "trange":
        yield Layer("range", use)
        return
    if any(function is each for each in _BUILT_IN):
        yield Layer(function.__name__, use)
    elif code := _generator_code(use, function):
        yield Layer("generator", use, code)
    elif name in ("split", "chunk", "batch_sampler") and not owner:
        yield Layer("data", use)
    yield from owner
    for argument in call.positional:
        yield from layers(use.of(argument), depth)


def _generator_code(use: Use, function: Any) -> CodeType | None:
    function = values.undecorated(function)
    if type(function) is not FunctionType or not use.place.scope.is_script(function.__globals__):
        return None
    return function.__code__ if function.__code__.co_flags & inspect.CO_GENERATOR else None


def _of_object(use: Use, value: object) -> Iterator[Layer]:
    for each in values.layers(value):
        if values.is_guarded_loader(each):
            yield Layer("loader", use)
        elif method := values.guarded_method(each):
            kind = "run.epochs" if method == "epochs" else f"loader.{method}"
            yield Layer(kind if kind in GUARDED else "loader", use)
        elif type(each) in _BUILT_IN:
            yield Layer(type(each).__name__, use)
        elif type(each) is GeneratorType:
            if each.gi_frame and use.place.scope.is_script(each.gi_frame.f_globals):
                yield Layer("generator", use, each.gi_code)
        elif code := _generator_code(use, values.class_attribute(type(each), "__iter__")):
            yield Layer("generator", use, code)
        elif values.is_named(each, "torch.DataLoader", "torch._BaseDataLoaderIter") or (
            each is value and (type(each) in (list, tuple) or values.is_array(each))
        ):
            yield Layer("data", use)
