"""Finds the loops around a safe point, and the iterators, that a resume would start anew."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from reprieve.pytorch.script import values
from reprieve.pytorch.script.expressions import (
    Constant,
    Expression,
    Operation,
    Path,
    parts,
    paths_in,
)
from reprieve.pytorch.script.graph import Loop
from reprieve.pytorch.script.iterables import GUARDED, Layer, layers
from reprieve.pytorch.script.losses import RestartedLoop
from reprieve.pytorch.script.place import Place, Use, counts_steps, restored_keys

_CYCLE = "write `loader.cycle()` for `itertools.cycle(loader)`"
_WRAP = (
    "wrap what it goes over, once, at the top of the guarded block, as in "
    '`batches = run.loader({}, name="batches")`, and go over `batches`'
)


@attrs.frozen(eq=False)
class Level:
    """One of the loops around the safe point, or an iterator that one of them draws from."""

    place: Place
    loop: Loop
    layers: Sequence[Layer]
    iterator: Path | None = None

    def has(self, *kinds: str) -> Layer | None:
        return next((layer for layer in self.layers if layer.kind in kinds), None)

    def tests(self) -> Iterator[tuple[int, Expression]]:
        blocks = self.place.flow.blocks
        return ((at, test) for at in self.loop.body if (test := blocks[at].test))

    @property
    def ends_at_a_step(self) -> bool:
        """Whether the loop is left by a test of the run's step."""
        successors = self.place.flow.graph.successors
        return any(
            not self.loop.body.issuperset(successors[at])
            and counts_steps(Use(self.place, at, test))
            for at, test in self.tests()
        )

    @property
    def finds_own_place(self) -> bool:
        is_while = self.place.flow.blocks[self.loop.head].iterable is None
        return bool(self.has("run.epochs", "loader.cycle")) or (is_while and self.ends_at_a_step)


def levels_of(place: Place) -> list[Level]:
    """Return the frame's loops around the safe point, outermost first."""
    found = []
    for loop in reversed(place.loops):
        iterable = place.flow.blocks[loop.head].iterable
        entry = min(place.flow.graph.entries(loop.head), default=loop.head)
        found.append(
            Level(place, loop, list(layers(Use(place, entry, iterable))) if iterable else [])
        )
    return found


def iterators_of(place: Place) -> Iterator[Level]:
    """Yield the iterators that the frame's loops draw from with `next`, across safe points."""
    flow = place.flow
    for path in dict.fromkeys(e.path for e in flow.within(place.looped) if e.kind == "change"):
        if not values.is_iterator(place.scope.value(path)) or place.is_restored(path):
            continue
        loop = next(
            (each for each in place.loops if flow.exposed_reads(path, [each.head], each)), None
        )
        if loop and not place.scope.is_of_process(path):
            yield Level(place, loop, list(layers(Use(place, place.at, path))), path)


def is_replayed(level: Level, inner: Sequence[Level]) -> bool:
    """Whether this is a loop over phases, which a resume goes through until one has work left."""
    is_for = level.place.flow.blocks[level.loop.head].iterable is not None
    return is_for and not level.has(*GUARDED) and any(each.finds_own_place for each in inner)


def judge(level: Level, outer: Sequence[Level], inner: Sequence[Level]) -> RestartedLoop | None:
    """Return what a resume gets wrong about a loop, given the loops around it and inside it."""
    if level.has("restored"):
        return None
    if level.has(*GUARDED):
        return _around_loader(level)
    if level.has("generator"):
        # Its own frame is judged, but a count around it is not in that frame.
        counter = level.has("enumerate", "islice")
        is_counted = counter and not _starts_from_run(counter) and _count_matters(level, counter)
        return (
            _loss(level, counter.kind, "count with `run.steps`") if counter and is_counted else None
        )
    if level.iterator:
        return _loss(level, "iter", _iterator_remedy(level))
    if is_replayed(level, inner):
        return None
    has_loader_inside = any(each.has(*GUARDED) for each in inner)
    if has_loader_inside and any(each.has("run.epochs") for each in outer):
        return None  # A resume skips the passes that the epoch has had.
    counter = level.has("range", "count")
    if counter and not level.has("data"):
        return _over_range(level, counter, outer, inner)
    if (data := level.has("data")) and not has_loader_inside and not _is_from_run(data.use):
        remedy = _WRAP.format(_text(data.use.expression, "..."))
        return _loss(level, "iter", _inside_batch(outer) or remedy, is_innermost=not inner)
    return None


def _iterator_remedy(level: Level) -> str:
    if level.has("count") and not level.has("data"):
        return "count with `run.steps`"
    return 'draw from `run.loader(..., name="batches").cycle()`, over the same data, in its place'


def _around_loader(level: Level) -> RestartedLoop | None:
    if level.has("cycle"):
        return _loss(level, "cycle", _CYCLE)
    guarded = level.has(*GUARDED)
    assert guarded is not None
    loader = _text(guarded.use.expression, "loader") if guarded.kind == "loader" else "loader"
    is_endless = guarded.kind == "loader.cycle"
    for layer in level.layers:
        if layer.kind not in ("enumerate", "islice", "range", "count") or _starts_from_run(layer):
            continue
        if not _count_matters(level, layer):
            continue
        function = layer.kind if layer.kind in ("enumerate", "islice") else "zip"
        if guarded.kind == "run.epochs":
            remedy = "count with the epoch that `run.epochs` yields"
        elif layer.kind in ("enumerate", "count"):
            remedy = "count with `run.steps`" if is_endless else _enumerate_remedy(layer, loader)
        elif is_endless:
            remedy = (
                f"write `{loader}.cycle(steps=n)` to stop at step n, and count with `run.steps`"
            )
        else:
            arguments = layer.call.positional if layer.call else ()
            limit = (
                _text(arguments[-1], "n") if len(arguments) == 1 + (function == "islice") else "n"
            )
            remedy = (
                f"write `for index, batch in {loader}.enumerate():`, and begin its body with "
                f"`if index >= {limit}: break`"
            )
        return _loss(level, function, remedy)
    return None


def _enumerate_remedy(layer: Layer, loader: str) -> str:
    given = (layer.call.arguments if layer.call else ())[layer.kind == "enumerate" :]
    start = _text(given[0], "start") if given else ""
    return f"write `{loader}.enumerate({start})` in its place, inside any `tqdm(...)`"


def _over_range(
    level: Level, counter: Layer, outer: Sequence[Level], inner: Sequence[Level]
) -> RestartedLoop | None:
    place, index = level.place, _index(level, counter)
    if _starts_from_run(counter):
        return None
    is_used = index is None or _is_read(level, index)
    if not is_used and (counter.kind == "count" or level.ends_at_a_step):
        return None
    for at, test in level.tests():  # The loop skips the rounds that are done.
        is_comparison = isinstance(test, Operation) and test.name in ("<", "<=", ">", ">=")
        if is_comparison and index in paths_in(test):
            others = (path for path in paths_in(test) if path != index)
            if any(counts_steps(Use(place, at, path)) for path in others):
                return None
    arguments = counter.call.positional if counter.call else ()
    texts = [_text(each, "n") for each in arguments]
    is_each_a_step = place.flow.graph.every_round_passes(level.loop, [place.at])
    if remedy := _inside_batch(outer):
        pass
    elif outer and counter.kind == "count":
        # Each pass over a range starts anew, as each epoch's count does.
        remedy = _WRAP.format(f"range({', '.join([*texts[:1], '10**9', *texts[1:]])})")
    elif outer or (not inner and (len(texts) > 2 or not is_each_a_step)):
        remedy = _WRAP.format(
            f"range({', '.join(_text(each, '...') for each in arguments) or '...'})"
        )
    elif inner:
        remedy = f"write `run.epochs({texts[0] if len(texts) == 1 else 'n'})`, which counts from 0"
    elif counter.kind == "count":
        remedy = "start it at `run.steps`"
    else:
        start = f"{texts[0]} + " if len(texts) == 2 and texts[0] != "0" else ""
        remedy = f"write `range({start}run.steps, {texts[-1] if texts else 'n'})`"
    return _loss(level, counter.kind, remedy, is_innermost=not inner)


def _inside_batch(outer: Sequence[Level]) -> str:
    is_inside = any(each.has("loader", "loader.enumerate", "loader.cycle") for each in outer)
    return "call `run.step()` once, after that loop" if is_inside else ""


def _starts_from_run(layer: Layer) -> bool:
    if layer.call is None:
        return False
    arguments = layer.call.arguments[layer.kind in ("enumerate", "islice") :]
    if any(counts_steps(layer.use.of(each)) for each in arguments):
        return True
    has_start = len(arguments) > (layer.kind in ("range", "islice"))
    return has_start and bool(restored_keys(layer.use.of(arguments[0])))


def _is_from_run(use: Use) -> bool:
    return counts_steps(use) and not isinstance(use.expression, Path)


def _count_matters(level: Level, layer: Layer) -> bool:
    if layer.kind == "islice":
        return not (layer.call and layer.call.positional[1:] == (Constant(None),))
    if layer.kind == "range" and not _is_length(layer):
        return True
    index = _index(level, layer)
    return index is None or (_is_read(level, index) and not _only_accumulates(level, layer, index))


def _is_length(layer: Layer) -> bool:
    arguments = layer.call.positional if layer.call else ()
    return len(arguments) == 1 and getattr(arguments[0], "name", "") == "len"


def _index(level: Level, layer: Layer) -> Path | None:
    """Return the variable that gets a layer's count, if that can be told."""
    blocks = level.place.flow.blocks
    if level.iterator or blocks[level.loop.head].iterable is None:
        return None
    around = [each.kind for each in level.layers[: list(level.layers).index(layer)]]
    is_paired = layer.kind == "enumerate" or around == ["zip"]
    if around and (around != ["zip"] or layer.kind == "enumerate") and around != ["islice"]:
        return None
    for event in blocks[blocks[level.loop.head].successors[0]].events:
        match event.subject, event.value:
            case Path() as path, Operation("element") if not is_paired:
                return path
            case Path() as path, Operation("unpacked", (Operation("element"), Constant(0))):
                return path
    return None


def _is_read(level: Level, index: Path) -> bool:
    flow = level.place.flow
    if any(at in level.loop.body for at, _ in flow.touching(index, "read")):
        return True
    return bool(
        flow.exposed_reads(index, flow.graph.successors[flow.blocks[level.loop.head].successors[0]])
    )


def _only_accumulates(level: Level, layer: Layer, index: Path) -> bool:
    """Whether an index serves only to step once in n batches. A resume comes at such a multiple."""
    place, flow = level.place, level.place.flow
    tests = [(at, test) for at, test in level.tests() if index in paths_in(test)]
    remainders = {
        part
        for _, test in tests
        for part in parts(test)
        if isinstance(part, Operation) and part.name == "%"
    }
    if len(remainders) != 1 or len(flow.touching(index, "read")) != len(tests):
        return False
    [remainder] = remainders
    if any(remainder not in parts(test) or paths_in(test).count(index) > 1 for _, test in tests):
        return False
    given = layer.call.arguments[1:] if layer.call else ()
    numbers = [place.scope.value(each) for each in (index, remainder.operands[1], *given)]
    if any(type(number) is not int for number in numbers) or numbers[1] < 1:
        return False
    count, period = numbers[0] + 1 - sum(numbers[2:]), numbers[1]
    is_conditional = not flow.graph.every_round_passes(level.loop, [place.at])
    return is_conditional and count % period == 0


def _loss(level: Level, function: str, remedy: str, *, is_innermost: bool = False) -> RestartedLoop:
    counter = level.has("enumerate", "range", "count")
    index = _index(level, counter) if counter and function not in ("cycle", "islice") else None
    if index is None and function == "iter" and not level.iterator and level.layers:
        name = _text(level.layers[-1].use.expression, function)
    else:
        name = str(level.iterator or index or function)
    return RestartedLoop(
        function=function,
        name=function if name == "_" else name,
        origin=level.place.origin(level.loop),
        remedy=remedy,
        index=index,
        may_be_one_step=is_innermost and index is not None,
    )


def _text(expression: Expression, otherwise: str) -> str:
    if isinstance(expression, Constant) and type(expression.value) is int:
        return str(expression.value)
    return str(expression) if isinstance(expression, Path) else otherwise
