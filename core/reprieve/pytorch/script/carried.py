"""Finds the variables that a frame's loops carry across a safe point, and that a resume loses.

A variable is carried by a loop that writes it, if a round can read what the round before left. One
that an outer loop computes anew in each round is not: a resume computes it again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Literal

import attrs

from reprieve.pytorch.script import excuses, fingerprint, values
from reprieve.pytorch.script.effects import Effect
from reprieve.pytorch.script.excuses import Carried
from reprieve.pytorch.script.expressions import GLOBAL, LOCAL, Constant, Operation, Path, paths_in
from reprieve.pytorch.script.graph import Loop
from reprieve.pytorch.script.losses import LostVariable
from reprieve.pytorch.script.place import Place, Use, restored_keys

_WRITES = ("bind", "reset", "change")
_How = Literal["rebound", "in place", "overwritten"]


@attrs.frozen(kw_only=True)
class Suspect:
    """A value that the loop reads, and that is lost if it turns out to change."""

    path: Path
    loss: LostVariable
    is_lasting: (
        bool  # False if an outer loop makes it anew, so that only one epoch's can be compared.
    )
    is_likely: bool  # Whether to name it if the run stops before it can be compared.


class Variables:
    """`replayed` are the loops that a resume goes through again, up to its own place."""

    def __init__(self, place: Place, replayed: Collection[Loop]) -> None:
        self._place, self._flow, self._replayed = place, place.flow, replayed
        self._effects = list(place.flow.within(place.looped))
        self._paths = {effect.path for effect in self._effects}
        self._excused: list[Path] = []

    def lost(self) -> Iterator[LostVariable]:
        """Yield what the code alone shows to be lost, though it may change only much later."""
        for path in dict.fromkeys(each.path for each in self._effects if self._writes(each)):
            if not self._place.scope.is_of_process(path) and (loss := self._judge(path)):
                yield loss
        yield from self._drawn_each_epoch()

    def _writes(self, effect: Effect) -> bool:
        """Whether an effect is sure to write. What the method of another object does is unknown."""
        if effect.kind in ("read", "bind"):
            return effect.kind == "bind"
        value = self._place.scope.value(effect.path)
        if isinstance(effect.value, Operation) and effect.value.name == "each":
            items = (
                dict.values(value)
                if values.is_a(value, dict)
                else value
                if type(value) is list
                else ()
            )
            if items and all(item in self._place.restored for item in items):
                return False  # It only lists parts of the state, like `list(model.parameters())`.
        if effect.kind == "call":
            is_scheduler = values.is_named(value, "torch.LRScheduler", "torch._LRScheduler")
            return is_scheduler and self._calls(effect.path, "step")
        if effect.kind == "reset" or values.is_named(value, "torch.Module", "torchmetrics.Metric"):
            return type(value) not in values.SCALARS and not fingerprint.is_opaque(value)
        return values.is_a(value, *values.CONTAINERS) or (
            values.is_array(value) and not fingerprint.is_opaque(value)
        )

    def _calls(self, path: Path, method: str) -> bool:
        return path / ("attribute", method) in self._paths

    def _judge(self, path: Path) -> LostVariable | None:
        place = self._place
        writes = self._flow.touching(path, *_WRITES, "call")
        writes = [(at, each) for at, each in writes if each.path == path and self._writes(each)]
        for loop in place.loops:
            inside = [(at, each) for at, each in writes if at in loop.body]
            if (
                not inside
                and any(each.kind == "reset" for _, each in writes)
                and place.is_restored(path)
            ):
                # What is reset at the top of an epoch is taken to be changed by its use.
                uses = self._flow.touching(path, "read")
                inside = [(at, Effect("change", path)) for at, _ in uses if at in loop.body]
            carried = Carried(place, loop, path, inside)
            if inside and self._is_carried(carried):
                return self._loss_of(carried)
        return None

    def _is_carried(self, carried: Carried) -> bool:
        flow, loop, path, at = self._flow, carried.loop, carried.path, self._place.at
        if loop in self._replayed and type(self._place.scope.value(path)) in values.SCALARS:
            return False
        # A resume comes in at the head of the loop, and not at the safe point.
        reads = flow.exposed_reads(path, [loop.head], loop)
        if not reads and not (carried.is_live and flow.persists(path, loop)):
            return False  # Like the loss, it is read only after a round that has set it.
        if self._has_first_value(carried):
            return True
        # With no first value, a read that may come first mostly depends on the same condition as
        # the write does. It is carried only if it feeds itself, or if every step reads it.
        feeds_itself = any(path in paths_in(effect.value) for _, effect in carried.writes)
        return bool(reads) and (feeds_itself or flow.graph.precedes(loop, reads, at))

    def _has_first_value(self, carried: Carried) -> bool:
        found, is_from_start = carried.first_values
        return bool(found) or not is_from_start or self._comes_from_outside(carried.path)

    def _comes_from_outside(self, path: Path) -> bool:
        """Whether a path can have a value when its function starts."""
        code = self._place.scope.code
        if path.home == LOCAL and not path.keys:
            given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] + code.co_freevars
            return path.root in given
        return bool(path.keys) or path.home != GLOBAL or code.co_name != "<module>"

    def _loss_of(self, carried: Carried) -> LostVariable | None:
        place, path = self._place, carried.path
        value = place.scope.value(path)
        binds = [effect for _, effect in carried.writes if effect.kind == "bind"]
        # `total += loss` changes a tensor of the state in place, unless `total` starts as a number.
        is_alias = value in place.restored and not any(
            isinstance(effect.value, Constant) for _, effect in carried.first_values[0]
        )
        is_rebound = any(not (is_alias and _is_update(effect)) for effect in binds)
        if values.is_iterator(value) or values.is_guarded_loader(value):
            return None  # These are for `loops.py`.
        how: _How = "rebound" if is_rebound else "in place"
        if place.is_owner_restored(path) if is_rebound else place.is_restored(path):
            if self._is_restored_again(path) or not self._is_overwritten(carried):
                return None
            how = "overwritten"
        if carried.is_excused():
            self._excused.append(path)
            return None
        loss = self._describe(carried, how)
        after_step = self._flow.graph.within_round(carried.loop, place.at) - {carried.loop.head}
        is_late = carried.loop is place.loops[0] and self._is_at_step()
        is_late = is_late and any(at in after_step for at, _ in carried.writes)
        return attrs.evolve(loss, is_changed_after_step=is_late)

    def _is_at_step(self) -> bool:
        call = self._place.waiting_call().expression
        return self._place.is_run(getattr(call, "receiver", None))

    def _is_restored_again(self, path: Path) -> bool:
        """A resume restores attributes once more when it comes to the batch loop."""
        trail = self._place.scope.trail(path)
        return any(each in self._place.restored and _has_attributes(each) for each in trail)

    def _is_overwritten(self, carried: Carried) -> bool:
        found, is_from_start = carried.first_values
        place = self._place
        return not is_from_start and all(
            place.repeats(at) and (effect.kind == "reset" or not self._is_from_state(at, effect))
            for at, effect in found
        )

    def _is_from_state(self, at: int, effect: Effect) -> bool:
        place = self._place
        # The variable is another name for a part of the state, or the part keeps its own value.
        owners = (each for each in paths_in(effect.value) if place.is_restored(each))
        if not place.is_owner_restored(effect.path):
            return any(owners)
        return not {effect.path.last_name, ...}.isdisjoint(
            restored_keys(Use(place, at, effect.value))
        )

    def _describe(self, carried: Carried, how: _How) -> LostVariable:
        place, path = self._place, carried.path
        whole = self._whole_object(path)
        if whole != path:
            how = "overwritten" if how == "overwritten" else "in place"
        starts = [Use(place, at, effect.value) for at, effect in carried.first_values[0]]
        binds = [at for at, each in self._flow.touching(whole, "bind") if each.path.covers(whole)]
        is_made_in_block = not self._comes_from_outside(whole) and all(
            map(place.is_in_guard, binds)
        )
        return LostVariable(
            path=whole,
            how=how,
            origin=place.origin(carried.loop),
            is_scalar=type(place.scope.value(whole)) in values.SCALARS,
            is_made_in_block=bool(binds) and is_made_in_block,
            is_set_in_block=any(place.is_in_guard(use.at) for use in starts),
            is_set_each_epoch=any(place.repeats(use.at) for use in starts)
            and not place.is_generator,
        )

    def _whole_object(self, path: Path) -> Path:
        """Return the object to put into the state, for a part of a meter, a buffer or a dict."""
        place = self._place
        for length, value in enumerate(place.scope.trail(path)):
            if length == len(path.keys) or value in place.restored:
                break
            own = values.attributes(value).values()
            is_trainer = path.prefix(length) == Path("self") or any(
                values.is_named(each, "reprieve.Run") or each in place.restored for each in own
            )
            if not (values.is_code(value) or (is_trainer and path.root == "self")):
                return path.prefix(length)
        return path

    def _drawn_each_epoch(self) -> Iterator[LostVariable]:
        """Yield what is drawn at the top of an epoch and used in its steps, like a permutation."""
        place, flow = self._place, self._flow
        if not place.loops:
            return
        loop = place.loops[0]
        for path in dict.fromkeys(
            e.path
            for at in flow.effects
            for e in flow.effects[at]
            if e.kind == "bind" and place.repeats(at) and at not in loop.body
        ):
            carried = Carried(place, loop, path, [])
            found, is_from_start = carried.first_values
            if is_from_start or not flow.exposed_reads(path, [loop.head], loop):
                continue
            if all(excuses.is_drawn_at_random(Use(place, at, each.value)) for at, each in found):
                is_kept = place.is_owner_restored(path)
                if is_kept and self._is_restored_again(path):
                    continue
                yield self._describe(carried, "overwritten" if is_kept else "rebound")

    def suspects(self) -> Iterator[Suspect]:
        """Yield the values that may change in ways which the code does not show."""
        place, flow, scope = self._place, self._flow, self._place.scope
        reads = dict.fromkeys(each.path for each in self._effects if each.kind == "read")
        for path in dict.fromkeys(map(scope.known_prefix, reads)):
            value = scope.value(path)
            if value is values.MISSING or fingerprint.is_opaque(value) or scope.is_of_process(path):
                continue
            if place.is_restored(path) or any(each.overlaps(path) for each in self._excused):
                continue
            writes = [
                pair for pair in flow.touching(path, "bind", "reset") if place.repeats(pair[0])
            ]
            loop = next((e for e in place.loops if flow.exposed_reads(path, [e.head], e)), None)
            if loop is None or any(at in loop.body and e.kind == "bind" for at, e in writes):
                continue  # The code shows all that is assigned, and `lost` has judged it.
            is_lasting = not (writes or place.is_repeated)
            is_scalar = type(value) in values.SCALARS
            if (is_scalar and not is_lasting) or self._calls(path, "set_epoch"):
                continue
            if not flow.exposed_reads(path, flow.graph.successors[place.at]) or excuses.is_timing(
                place, path
            ):
                continue
            yield Suspect(
                path=path,
                loss=self._describe(
                    Carried(place, loop, path, []), "rebound" if is_scalar else "in place"
                ),
                is_lasting=is_lasting,
                is_likely=self._is_likely_to_change(path, value),
            )

    def _is_likely_to_change(self, path: Path, value: object) -> bool:
        if values.is_named(value, "torch.Optimizer", "torch.GradScaler"):
            return False  # These may have no state, and the check "missing" can tell.
        is_stepped = any(self._calls(path, name) for name in ("step", "add", "push"))
        return is_stepped or values.is_random_generator(value)


def _is_update(effect: Effect) -> bool:
    return isinstance(effect.value, Operation) and effect.value.name == "in place"


def _has_attributes(value: object) -> bool:
    """Whether `value` is a module or a plain object, of which the attributes are the state."""
    is_plain = bool(values.attributes(value)) and not hasattr(type(value), "state_dict")
    return values.is_named(value, "torch.Module") or is_plain
