"""The script's state, and all that can be reached from it.

This is where the three parts meet. The entries of `state` are saved whole. `Structure` follows the
keys, objects and parameters that training adds, and `Holder` waits for those on a resume. An
`AttributeTracker` saves whatever else has changed inside the objects.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import attrs
import torch

from reprieve.checkpoint.tree import is_encodable_container
from reprieve.errors import ReprieveError
from reprieve.event import Finding
from reprieve.pytorch import inexact, rng
from reprieve.pytorch.attributes import rules
from reprieve.pytorch.attributes.graph import Graph, Root
from reprieve.pytorch.attributes.originals import ContentOriginal, Covered, Scope
from reprieve.pytorch.attributes.tracker import AttributeTracker
from reprieve.pytorch.changes.record import BuildRecord
from reprieve.pytorch.state import (
    dtensor,
    modules,
    objects,
    optimizers,
    restoring,
    summary,
    wrappers,
)
from reprieve.pytorch.state.deepspeed import engines
from reprieve.pytorch.state.encode import Encoder
from reprieve.pytorch.state.entries import is_valid_key, with_value
from reprieve.pytorch.state.holding import Holder, Position
from reprieve.pytorch.state.objects import Keys, path_of
from reprieve.pytorch.state.script_source import ScriptSource
from reprieve.pytorch.state.structure import Structure
from reprieve.pytorch.state.structure_record import StructureRecord
from reprieve.util.garbage import gc_paused

# More new objects than this at once are the items of a buffer, and are not looked into.
_MAX_LATE_OBJECTS = 1000
_SCOPES = {objects.PLAIN_OBJECT: Scope.IN_STATE, "object": Scope.DECLARED}


class ScriptState:
    """`hidden` returns the modules, optimizers and so on that are inside a framework's state.

    A framework has start-up hooks that may reset things. With `waits_for_framework`, attributes are
    therefore watched only from `watch` on, and restored only in `end_set_up`.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        position: Position,
        built: BuildRecord,
        *,
        hidden: Callable[[], Mapping[str, object]],
        is_ignored: Callable[[str], bool],
        waits_for_framework: bool,
    ) -> None:
        self.entries, self._hidden, self._is_ignored = state, hidden, is_ignored
        self._built = built
        self.source = ScriptSource()
        self.structure = Structure(state, self.source)
        self.structure.watch_parts(self.saved_parts())
        self.attributes = AttributeTracker(is_ignored)
        self.holder = Holder(state, position, self._restore_held)
        self.record: StructureRecord | None = None  # That of the checkpoint, if it has one.
        self._waits = waits_for_framework
        self._is_watching = self._has_stepped = False
        self._is_set_up = False  # Whether some loop has begun, or a step has been taken.
        self._rebound: dict[str, Any] = {}  # See `restore_rebound_entries`.
        self._group_settings: dict[str, list[dict[str, Any]]] = {}  # See `_restore_held`.
        # A guard's start asks for the graph several times, and none of the script's code runs
        # in between. So one walk serves until the start ends, or a checkpoint is restored.
        self._is_starting = True
        self._graph_at_start: Graph | None = None

    def end_start(self) -> None:
        """The script's own code is about to run, and may change what can be reached."""
        self._is_starting, self._graph_at_start = False, None

    def close(self) -> None:
        self.holder.stop_watching()
        self.source.close()

    # What there is

    def saved_parts(self) -> dict[str, Any]:
        found = {path_of(keys): value for keys, value in self.structure.objects.items()}
        found |= {path: part for path, part in self._hidden().items() if part is not None}
        return found | engines.inner_parts(found)

    def parts(self) -> dict[str, Any]:
        """Return the live objects by path, with the modules and optimizers in their attributes."""
        parts = self.saved_parts()
        known = {id(wrappers.unwrap_optimizer(part)) for part in parts.values()}
        for path, original in self._graph().trained.items():
            value = original.value
            if id(value) not in known:
                parts[path] = value
                known.update(
                    map(id, value.modules() if isinstance(value, torch.nn.Module) else [value])
                )
        return parts

    def _structured_parts(self) -> dict[str, Any]:
        """A module in an attribute is left out, since all of its attributes are followed."""
        saved, parts = self.saved_parts(), self.parts().items()
        return {k: each for k, each in parts if k in saved or not isinstance(each, torch.nn.Module)}

    def _graph(self) -> Graph:
        if self._is_watching:
            return self.attributes.graph
        if self._graph_at_start is not None:
            return self._graph_at_start
        graph = Graph(self._is_ignored)
        with gc_paused():
            graph.add_roots(self._roots(self.structure.objects, {}))
        if self._is_starting:
            self._graph_at_start = graph
        return graph

    def tensors_by_path(self) -> dict[str, torch.Tensor]:
        """Return each tensor that has the same path in every attempt."""
        found = {
            path: original.value
            for path, original in self._graph().by_path.items()
            if isinstance(original, ContentOriginal) and isinstance(original.value, torch.Tensor)
        }
        found |= {path_of(keys): each for keys, each in objects.tensors_in(self.entries).items()}
        for path, part in self.saved_parts().items():
            if isinstance(part, torch.nn.Module):
                found |= {f"{path}/{name}": each for name, each in modules.parameters_of(part)}
        return found

    def reached(self) -> list[object]:
        """Return the objects, containers and tensors that a resume restores."""
        return [
            self.entries,
            *getattr(self.entries, "maps", ()),  # An adapter chains its own to the script's.
            *objects.containers_in(self.entries),
            *objects.tensors_in(self.entries).values(),
            *self.saved_parts().values(),
            *self.attributes.reached(),
        ]

    def _roots(self, found: Mapping[Keys, object], values: Mapping[str, Any]) -> list[Root]:
        return roots_of(found, values, self.structure.in_place)

    # Saving

    def collect(self, keys: Collection[str] | None = None) -> dict[str, Any]:
        """Return each entry, with the states of its objects in their places."""
        values = {}
        for key, value in list(self.entries.items()):
            is_empty = value is None and not self.structure.had_value(key)
            if is_empty or (keys is not None and key not in keys):
                continue
            try:
                if not is_valid_key(key):
                    raise ReprieveError(f"state has the key {key!r}, which is no plain string")
                values[key] = objects.capture(value, (key,), self.structure.in_place)
            except ReprieveError as error:
                self._tolerate(key, error)
        for place, saved in self.holder.waiting().items():
            values = with_value(values, place, saved)
        return values

    def encode(self, values: Mapping[str, Any], encoder: Encoder) -> dict[str, Any]:
        trees = {}
        for key, value in values.items():
            try:
                trees[key] = encoder.encode(value, (key,))
            except ReprieveError as error:
                self._tolerate(key, error)
        return trees

    def _tolerate(self, key: Any, error: ReprieveError) -> None:
        """An entry that the script has bound along the way must not cost the checkpoint."""
        if not self.structure.was_rebound(key):
            raise error
        if not self._is_ignored(str(key)):
            remedy = f"it is not saved. If a resume does not need it, set ignore=[{key!r}]"
            inexact.warn(Finding("state", str(error).partition(";")[0], remedy))

    def _survey(self) -> tuple[dict[str, Any], Covered]:
        """Return what `collect` does, and the tensors that are in it."""
        with rng.kept():
            values = self.collect()
        return values, summary.covered_by(values)

    def _covered(self) -> Covered:
        """Most attributes are no tensors, and then no `state_dict` needs to be called."""
        return _Lazy(functools.cache(lambda: self._survey()[1]))

    def internal_values(self, values: Mapping[str, Any], covered: Covered) -> dict[str, Any]:
        """Return what is saved beside the entries. `values` and `covered` are the entries'."""
        if not (self._is_watching or self._waits):
            self._watch(values, covered, ())
        paths = functools.cache(lambda: {id(v): k for k, v in self.tensors_by_path().items()})
        record = self.structure.record(self.parts(), paths)
        if self.record is not None:
            record = record.with_held(self.record, map(path_of, self.holder.waiting()))
        self.attributes.forget_replaced(self.entries)
        # Checkpoints store these keys, so they must never change.
        return {".structure": record.to_state(), ".attributes": self.attributes.capture(covered)}

    def watch(self, roots: Iterable[Root] = ()) -> None:
        """Remember what the script has built, here and in a framework's own `roots`."""
        self._watch(*self._survey(), roots)

    def _watch(self, values: Mapping[str, Any], covered: Covered, more: Iterable[Root]) -> None:
        self._is_watching = True
        waiting = self.holder.waiting()
        found = {keys: each for keys, each in self.structure.objects.items() if keys not in waiting}
        containers = [
            Root(path=key, value=value, scope=Scope.REACHED)
            for key, value in self.entries.items()
            if is_encodable_container(value) and not isinstance(value, tuple)
        ]
        self.attributes.watch([*self._roots(found, values), *containers, *more], covered)
        self.structure.watch_parts(self._structured_parts())

    def watch_data(self, path: str, part: object) -> None:
        """Follow the small attributes of a loader's dataset or collator, unless that is done."""
        if id(part) in self.attributes.graph.by_id or rules.is_code(part):
            return
        self.attributes.forget(path, keep_saved=True)
        self.attributes.watch([Root(path=path, value=part, scope=Scope.DATA, is_saved=False)], ())
        if self._is_set_up or not self._waits:
            self.attributes.restore((), is_final=self._is_set_up)

    def check(self, *, in_loop: bool = True) -> None:
        """Notice what has come into the state, and warn of what a resume could not rebuild."""
        self.holder.look()
        # What the first step finds may come from set-up code, if no main loop has ended that.
        has_run, in_loop = in_loop, in_loop and self._is_set_up
        self._notice_objects(in_loop=in_loop, has_run=has_run)
        # A hook that the first step brings comes again in every attempt.
        is_late = in_loop and self._has_stepped
        self.structure.check_hooks(in_loop=is_late, is_ignored=self._is_ignored)
        self.structure.check_parts(self._structured_parts(), in_loop=in_loop)

    @contextlib.contextmanager
    def restructuring(self, path: str) -> Iterator[None]:
        """Take what the block does to the structure of the module at `path` as built."""
        # What has changed before the block still counts.
        self.structure.check_parts(self._structured_parts(), in_loop=self._is_set_up)
        with self.structure.restructuring(path):
            yield

    def _notice_objects(self, *, in_loop: bool = False, has_run: bool = False) -> None:
        come, gone = self.structure.find_new_objects(in_loop=in_loop)
        for keys in gone:
            self.attributes.forget(path_of(keys), keep_saved=self.holder.holds(keys))
            self.structure.forget_part(path_of(keys))
        new = [keys for keys in come[:_MAX_LATE_OBJECTS] if not self.holder.holds(keys)]
        found = {keys: self.structure.objects[keys] for keys in new}
        self._built.note_new({path_of(k): each for k, each in found.items()}, has_run=has_run)
        if found and self._is_watching:
            values, covered = self._survey()
            self.attributes.watch(self._roots(found, values), covered, is_late=True)

    # Restoring

    def plan(
        self,
        saved: Mapping[str, Any],
        record: StructureRecord | None,
        origin_of: restoring.OriginOf,
        reserved: restoring.Reservations,
        keys: Collection[str] | None,
    ) -> restoring.RestorePlan:
        """Plan to restore the entries with these keys, or else all."""
        self.end_start()
        plan = restoring.RestorePlan(restoring.Rules(record=record, origin_of=origin_of), reserved)
        entries = {key: value for key, value in saved.items() if not key.startswith(".")}
        if keys is not None:
            entries |= {key: restoring.UNCHANGED for key in self.entries if key not in entries}
        plan.add_state(self.entries, entries)
        return plan

    def attribute_counterparts(self, saved: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
        """Yield each sharded tensor among the attributes, with its saved value."""
        contents = {k: v for entry in saved.values() for k, v in entry.get("contents", {}).items()}
        originals = self._graph().by_path if contents else {}
        for path in contents.keys() & originals.keys():
            if dtensor.is_dtensor(live := originals[path].value):
                yield live, contents[path].state["data"]

    @gc_paused()
    def digests(self, keys: Collection[str] | None, *, is_strict: bool) -> dict[str, object]:
        """Return a `summary.digest` for each of these entries, or else for all."""
        with rng.kept():
            values = self.collect(keys)
        return {key: summary.digest(each, is_strict=is_strict) for key, each in values.items()}

    def warn_of_set_up(self, keys: Iterable[str], better_place: str) -> None:
        """Name the entries that code before the loop has changed, which may be on purpose."""
        for key in keys:
            is_handled = key in self._rebound or self.holder.holds_inside(key)
            if not (is_handled or self._is_ignored(key)):
                inexact.warn_inexact(
                    "the code before the loop has changed state[%r] after it was restored, so this "
                    "resume is not exact. Move that code %s. If it is meant, set ignore=[%r]",
                    key,
                    better_place,
                    key,
                )

    def reshape(self, record: StructureRecord | None, parts: Mapping[str, Any]) -> None:
        """Give `parts` the buffers and the parameter groups that they had at the save."""
        paths = [path for path in (record.groups if record else ()) if path in parts]
        tensors = self.tensors_by_path() if paths else {}
        self.structure.watch_parts(self._structured_parts())
        for path, forms in record.buffers.items() if record else ():
            if isinstance(parts.get(path), torch.nn.Module):
                modules.reshape_buffers(parts[path], forms)
        for path in paths:
            if record and isinstance(parts[path], torch.optim.Optimizer):
                optimizers.regroup(parts[path], record.groups[path], tensors)

    def after_restore(
        self,
        plan: restoring.RestorePlan,
        record: StructureRecord | None,
        attributes: Mapping[str, Any],
        *,
        is_own: bool,
    ) -> None:
        """Take over what the entries' restore has left, and restore the attributes."""
        self.record = record
        if record is not None:
            self.structure.load(record)
            self.holder.hold(plan.held, record)
            self._rebound = {key: self.entries[key] for key in record.added if key in self.entries}
        self._notice_objects()
        self.attributes.load(attributes, is_own=is_own)
        if not self._waits:
            values, covered = self._survey()
            if not self._is_watching:
                self._watch(values, covered, ())
            self.attributes.restore(covered, is_final=False)
        self._note_group_settings()

    def _note_group_settings(self) -> None:
        if self.record is not None and self.record.late:
            self._group_settings = {
                path: [dict(group) for group in part.param_groups]
                for path, part in self.parts().items()
                if isinstance(part, torch.optim.Optimizer)
            }

    def _restore_held(self, keys: Keys, saved: Any) -> None:
        live, path = objects.lookup(self.entries, keys), path_of(keys)
        self._notice_objects()
        inside = {k: v for k, v in self.structure.objects.items() if k[: len(keys)] == keys}
        self.reshape(self.record, {path_of(k): v for k, v in inside.items()})
        if path in getattr(self.record, "late", ()):
            self._built.note_built({path_of(k): v for k, v in inside.items()}, is_late=True)
        restoring.restore_value(live, saved, keys)
        if isinstance(live, torch.optim.Optimizer):
            self._group_settings[path] = [dict(group) for group in live.param_groups]
        elif isinstance(getattr(live, "optimizer", None), torch.optim.Optimizer):
            # A scheduler sets its optimizer's rates when it is built.
            for other, part in self.parts().items():
                if (
                    other in self._group_settings
                    and part.param_groups is live.optimizer.param_groups
                ):
                    optimizers.set_group_settings(part, self._group_settings[other])
        self.holder.note_restored(keys)
        values, covered = self._survey()
        for inner in map(path_of, inside):
            self.attributes.forget(inner, keep_saved=True)
            self.structure.forget_part(inner)
        self.attributes.watch(self._roots(inside, values), covered)
        self.attributes.restore(covered, is_final=self._is_set_up)

    def restore_rebound_entries(self) -> None:
        """Training rebinds these entries, so what set-up code gave one is only its first value."""
        for key, saved in self._rebound.items():
            live = self.entries.get(key)
            if live is not saved and isinstance(self.entries, MutableMapping):
                self.entries[key] = self._rebound[key] = _restored(live, saved, key)

    def end_set_up(self) -> None:
        """The script has come to a loop. Undo what its set-up code has done to the attributes."""
        self.check(in_loop=False)
        self.attributes.end_set_up(self._covered())
        self._is_set_up = True

    def restore_attributes_again(self) -> None:
        self.attributes.restore_trained(self._covered())

    def after_first_step(self) -> None:
        self._rebound = {}
        self.check()
        self._is_set_up = self._has_stepped = True
        self.attributes.finish_restoring()
        self.attributes.warn_of_unseen()

    def after_step(self, *, in_epoch: bool) -> None:
        self.holder.after_step(in_epoch=in_epoch)
        self._group_settings = {}


def roots_of(
    found: Mapping[Keys, object], values: Mapping[str, Any], in_place: Collection[int]
) -> list[Root]:
    """Return a root for each object that was `found`. `values` has the states of the objects."""
    roots = []
    for keys, value in found.items():
        if type(value).__module__.startswith("reprieve"):
            continue
        handler = objects.handler_of(value, in_place)
        is_plain = handler is not None and handler.kind == objects.PLAIN_OBJECT
        own = getattr(objects.lookup(values, keys), "state", None)
        roots.append(
            Root(
                path=path_of(keys),
                value=wrappers.unwrap_optimizer(value),
                scope=_SCOPES.get(handler.kind if handler else "", Scope.REACHED),
                is_saved=not is_plain,
                own_keys=own
                if handler and handler.kind == "object" and isinstance(own, Mapping)
                else (),
            )
        )
    return roots


@attrs.frozen
class _Lazy:
    make: Callable[[], Covered]

    def __contains__(self, item: object) -> bool:
        return item in self.make()


def _restored(live: Any, saved: Any, key: str) -> Any:
    record = StructureRecord(long=[key], rebound={key: False})
    return restoring.restore_value(live, saved, (key,), record)
