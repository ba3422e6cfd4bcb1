"""What happens to the state as the script passes the landmarks of its loop."""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Protocol

from reprieve.pytorch.changes.record import BuildRecord
from reprieve.pytorch.data.identity import parts_of
from reprieve.pytorch.data.progress import Progress
from reprieve.pytorch.state.gradients import PendingGradients
from reprieve.pytorch.state.train_state import TorchState
from reprieve.runtime.counter import StepCounter

# A look at the state's structure waits until training has run this many times as long as it takes.
_PATIENCE = 200
_FREE_LOOKS = 32  # The first looks do not wait, since the epochs of a trial run are short.


class _Session(Protocol):
    state: TorchState
    progress: Progress
    built: BuildRecord
    gradients: PendingGradients

    def check_total(self, total: float) -> None: ...


class LoopEvents:
    """The `LoopListener` of a session. `hosted` means that a framework runs the loop."""

    def __init__(self, session: _Session, counter: StepCounter, *, hosted: bool) -> None:
        self._session, self._counter, self._hosted = session, counter, hosted
        self.may_be_in_set_up = not hosted
        self.has_asked_mid_epoch = False
        self._digest: str | None = None  # That of the state, before code that may change it.
        self._is_look_due = False
        self._looks, self._next_look_at = 0, 0.0
        self._first_step = self._next_step = 0

    def on_length(self, name: str, length: int, *, is_over: bool = False) -> None:
        self._session.built.note_length(name, length, is_over=is_over)

    def on_last_step(self, step: int) -> None:
        self._session.check_total(step)

    def on_loader(self, name: str, loader: object) -> None:
        for role, part in parts_of(loader).items():
            self._session.state.script.watch_data(f"{name or 'loader'}/{role}", part)

    def is_in_state(self, value: object) -> bool:
        return any(each is value for each in self._session.state.script.structure.objects.values())

    def on_skipped_loop(self) -> None:
        self.may_be_in_set_up = False
        self.remember_state()

    def remember_state(self, keys: Collection[str] | None = None) -> None:
        """Code is to come that may change restored state, as it did before the checkpoint."""
        if self._digest is None:
            self._digest = self._session.state.script.digest(keys)

    def end_set_up(self, keys: Collection[str] | None = None) -> None:
        """Undo what set-up code has done to restored state. `keys` are as in `remember_state`."""
        state, digest, self._digest = self._session.state, self._digest, None
        state.script.holder.settle()
        if digest is not None and digest != state.script.digest(keys):
            state.restore_again(keys)
            if keys is None:
                self._session.built.note_restored_again()
        state.script.end_set_up()
        self._session.gradients.restore()
        if not self._hosted:
            self._session.built.compare(is_resumed=False)

    def on_main_loop(self, *, ends_set_up: bool) -> None:
        self.may_be_in_set_up = False
        if ends_set_up:
            self.end_set_up()
        else:
            self._session.state.script.check(in_loop=False)

    def on_main_loop_end(self) -> None:
        if not self._session.progress.setting_up:
            self._session.state.script.check()

    def on_steps_read(self) -> None:
        """`while run.steps < n` is a main loop too, of which this read is the only sign."""
        session = self._session
        if session.progress.has_main_loop or not session.state.script.source.is_before_loops():
            self.may_be_in_set_up = False
        else:
            self.end_set_up()

    def on_return_to_pass(self) -> None:
        self._session.gradients.restore()

    def on_boundary(self) -> None:
        if not self._session.progress.is_catching_up:
            self._session.gradients.release()  # The live ones are up to date from here on.
        self._session.state.script.holder.at_boundary()
        self._is_look_due = True
        self._counter.request_attention()

    def after_first_step(self) -> None:
        self.may_be_in_set_up = False
        self._first_step = self._counter.steps
        self._session.state.release_checkpoint()
        self._session.gradients.release()
        self._session.state.script.after_first_step()
        self._session.built.compare(is_resumed=False)

    def at_slow_step(self) -> int:
        """Look at the structure early in each epoch, and ever more rarely. Returns when next."""
        script, steps = self._session.state.script, self._counter.steps
        script.after_step(in_epoch=self._session.progress.in_epoch)
        began = time.monotonic()
        is_due, self._is_look_due = self._is_look_due or steps >= self._next_step, False
        if is_due and (self._looks < _FREE_LOOKS or began >= self._next_look_at):
            script.check()
            self._looks += 1
            self._next_look_at = began + (time.monotonic() - began) * _PATIENCE
        if steps >= self._next_step:
            self._next_step = steps + max(1, (steps - self._first_step) // 2)
        return steps + 1 if self._session.progress.look_for_prefetchers() else self._next_step
