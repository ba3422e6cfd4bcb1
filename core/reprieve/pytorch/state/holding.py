"""Holds the saved state of objects that the script makes inside the guarded block, until it has.

A script binds such an object in a plain dict, which can tell nobody. So while something is held,
and only until the next step, a profile function looks at the dict before each call. The object is
then restored before any of its methods runs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, Protocol

import attrs
import torch

from reprieve.errors import ReprieveError
from reprieve.pytorch import inexact, rng
from reprieve.pytorch.state import modules, objects, roundtrip
from reprieve.pytorch.state.objects import Keys, path_of
from reprieve.pytorch.state.restoring import Held
from reprieve.pytorch.state.structure_record import StructureRecord


class Position(Protocol):
    """Where the script is, compared with where it was at the checkpoint."""

    @property
    def setting_up(self) -> bool: ...

    @property
    def is_past_saved_loop(self) -> bool: ...

    @property
    def is_catching_up(self) -> bool:
        """Whether it is running lines that had already run when the checkpoint was made."""


@attrs.define(eq=False)
class _Hold:
    keys: Keys
    saved: Any
    misfit: str | None  # It is None once the state is in a live object.
    found: Any  # What was last found at `keys`.
    is_late: bool  # Otherwise the object stays, and gets other parameters.
    is_made_anew: bool  # A binding after the checkpoint's place is a new object, with no past.
    layout: object = None  # That of a module, when it was last restored.
    was_bound: bool = False


class Holder:
    """`restore` puts a saved value into what is at its keys, or raises if it does not fit."""

    def __init__(
        self, state: Mapping[str, Any], position: Position, restore: Callable[[Keys, Any], None]
    ) -> None:
        self._state, self._position, self._restore = state, position, restore
        self._holds: list[_Hold] = []
        self._outer_profile: Any = None
        self._is_watching = self._is_busy = self._is_settling = False
        self._random_before: Mapping[str, Any] | None = None
        self._skipped_call: FrameType | None = None
        self._boundaries = 0

    def hold(self, held: Iterable[Held], record: StructureRecord) -> None:
        self._holds = []
        for each in held:
            path, found = path_of(each.keys), objects.lookup(self._state, each.keys)
            hold = _Hold(
                keys=each.keys,
                saved=each.saved,
                misfit=each.misfit,
                found=found,
                is_late=path in record.late
                or not (path in record.rebuilt or path in record.groups),
                is_made_anew=record.late.get(path, False),
                layout=_layout(found),
            )
            self._holds.append(hold)
        self.watch()

    def waiting(self) -> dict[Keys, Any]:
        """Return the saved values that no live object has taken, which a save has to pass on."""
        return {hold.keys: hold.saved for hold in self._holds if hold.misfit}

    def holds(self, keys: Keys) -> bool:
        """Whether there is saved state for the object at `keys`, or for a container around it."""
        return any(hold.keys == keys[: len(hold.keys)] for hold in self._holds)

    def holds_inside(self, key: str) -> bool:
        return any(hold.keys[0] == key for hold in self._holds)

    def note_restored(self, keys: Keys) -> None:
        for hold in self._holds:
            if hold.keys == keys:
                hold.misfit = None

    def watch(self) -> None:
        # A profiler that is written in C cannot be called from here, and is left in place.
        outer = sys.getprofile()
        if self._holds and not self._is_watching and (outer is None or callable(outer)):
            self._outer_profile, self._is_watching = outer, True
            sys.setprofile(self._on_call)

    def stop_watching(self) -> None:
        if self._is_watching and sys.getprofile() in (self._on_call, None):
            sys.setprofile(self._outer_profile)
        self._is_watching, self._random_before, self._skipped_call = False, None, None

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if self._outer_profile is not None:
            self._outer_profile(frame, event, argument)
        if self._skipped_call is not None:
            if event == "return" and frame is self._skipped_call:
                self._end_skipped_call()
            return
        if self._is_busy or event not in ("call", "c_call"):
            return
        self.look()
        name = frame.f_code.co_name if event == "call" else None
        if name == "__init__" and self._random_before is None:
            if self._is_wanted(frame.f_locals.get("self")):
                self._random_before, self._skipped_call = rng.capture(), frame
        elif name in ("_wrapped_call_impl", "__call__") and not self._position.setting_up:
            called = frame.f_locals.get("self")
            if issubclass(type(called), torch.nn.Module):
                self._before_forward(called)
                self._random_before = None
                self._skipped_call = frame if self._is_watching else None

    def _end_skipped_call(self) -> None:
        """A forward pass or a constructor has returned. A script binds nothing inside those."""
        self._skipped_call, before = None, self._random_before
        if before is not None and roundtrip.is_equal(before, rng.capture()):
            self._random_before = None  # It drew nothing, and what is drawn next may be training's.

    def _is_wanted(self, instance: object) -> bool:
        """Whether `instance`, which is being built, may be one of the held objects."""
        kinds = {getattr(hold.saved, "kind", "module") for hold in self._holds}
        if issubclass(type(instance), torch.nn.Module):
            return "module" in kinds
        is_plain = objects.PLAIN_OBJECT in kinds and any(
            getattr(hold.saved, "state", None) == {"type": type(instance).__name__}
            for hold in self._holds
            if getattr(hold.saved, "kind", None) == objects.PLAIN_OBJECT
        )
        return is_plain or ("object" in kinds and hasattr(type(instance), "load_state_dict"))

    def look(self) -> None:
        """Restore each held value for which the script has bound an object since the last look."""
        for hold in self._holds:
            found = objects.lookup(self._state, hold.keys)
            if found is not hold.found:
                self._on_binding(hold, found)

    def _on_binding(self, hold: _Hold, found: object) -> None:
        hold.found = found
        is_behind = self._position.is_catching_up
        if found is None:
            return
        if self._position.is_past_saved_loop or (hold.is_made_anew and not is_behind):
            self._holds = [each for each in self._holds if each is not hold]
            return
        if not (hold.misfit or self._is_watching or is_behind or self._is_settling):
            self._holds = [each for each in self._holds if each is not hold]
            inexact.warn_inexact(
                "the script has put a new object at %r during its first step. If that was to take "
                "the place of the saved one, this resume is not exact; bind it before the step",
                path_of(hold.keys),
            )
            return
        self._try(hold)
        if hold.misfit is None and hold.was_bound and not is_behind:
            inexact.warn_inexact(
                "the script has put two objects at %r before its first step, and both got the "
                "saved state. If the second begins a new phase, this resume is not exact; give "
                "each phase a loop of its own, as in run.epochs(n, name=...)",
                path_of(hold.keys),
            )
        hold.was_bound = hold.misfit is None
        # The first attempt drew the object's initial values long before the checkpoint.
        before, self._random_before = self._random_before, None
        if before is not None and not self._position.setting_up:
            rng.restore(before)

    def _try(self, hold: _Hold) -> None:
        self._is_busy = True
        try:
            self._restore(hold.keys, hold.saved)
            hold.misfit, hold.layout = None, _layout(hold.found)
        except inexact.Refused:
            raise
        except ReprieveError as error:
            hold.misfit = str(error)
        finally:
            self._is_busy = False

    def settle(self, *, has_caught_up: bool) -> None:
        """Restore the modules and optimizers that the script has given other parameters.

        Once it has caught up with the checkpoint, new parameters in a restored module are training.
        """
        self._is_settling = True
        try:
            self.look()
        finally:
            self._is_settling = False
        has_restored = False
        for hold in sorted(
            self._holds, key=lambda hold: not isinstance(hold.found, torch.nn.Module)
        ):
            is_stale = (not has_caught_up and hold.layout != _layout(hold.found)) or (
                has_restored and isinstance(hold.found, torch.optim.Optimizer)
            )
            if hold.found is not None and (hold.misfit or is_stale):
                self._try(hold)
                has_restored = has_restored or hold.misfit is None
        before, self._random_before = self._random_before, None
        if has_restored and before is not None and not self._position.setting_up:
            rng.restore(before)

    def _before_forward(self, called: object) -> None:
        """A module that is about to be used has got all the structure that it is going to get."""
        for hold in self._holds:
            if hold.is_late or not isinstance(hold.found, torch.nn.Module):
                continue
            if any(each is called for each in hold.found.modules()):
                self.settle(has_caught_up=not self._position.is_catching_up)
                self._refuse_misfit(hold)
                self._holds = [each for each in self._holds if each is not hold]
                break
        # The forward pass may compile, which would take far longer under a profile function.
        is_done = not any(hold.misfit or (hold.layout and not hold.is_late) for hold in self._holds)
        if is_done and not self._position.is_catching_up:
            self.stop_watching()

    def _refuse_misfit(self, hold: _Hold) -> None:
        if hold.misfit:
            raise ReprieveError(
                f"the checkpoint does not fit this job: {hold.misfit}. Training had changed the "
                f"structure of {path_of(hold.keys)!r}, and this attempt has not done so again; "
                "make that change before the guard"
            )

    def release_restored(self) -> None:
        """The checkpoint's loop is over, so whatever the script makes next is new."""
        self.look()
        self._holds = [hold for hold in self._holds if hold.misfit]

    def at_boundary(self) -> None:
        """An epoch begins or a pass ends, which is where scripts make their new objects."""
        self._boundaries += 1
        self.watch()

    def after_step(self, *, in_epoch: bool) -> None:
        """Let go of what has been restored, and name what should have been by now."""
        self.look()
        self.stop_watching()
        for hold in self._holds:
            if not hold.is_late:
                self._refuse_misfit(hold)
            # A line that runs whenever its object is missing may come at the end of the epoch.
            elif hold.misfit and (hold.is_made_anew or not in_epoch or self._boundaries > 2):
                inexact.warn_inexact(
                    "the checkpoint has %r, but %s, so this resume is not exact. Its state is held "
                    "until the script binds it",
                    path_of(hold.keys),
                    hold.misfit,
                )
        self._holds = [hold for hold in self._holds if hold.misfit]

    def finish(self) -> None:
        """The block has ended. Its last checkpoint must not have a module that was left out."""
        self.stop_watching()
        self.settle(has_caught_up=True)
        for hold in self._holds:
            if not hold.is_late:
                self._refuse_misfit(hold)


def _layout(value: object) -> object:
    return modules.layout_of(value) if isinstance(value, torch.nn.Module) else None
