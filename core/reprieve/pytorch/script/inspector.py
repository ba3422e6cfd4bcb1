"""Decides when to look at the script's frames, and warns of what it finds there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from reprieve.pytorch import inexact
from reprieve.pytorch.data.progress import Progress
from reprieve.pytorch.script import unbound, wording
from reprieve.pytorch.script.aliases import Aliases
from reprieve.pytorch.script.losses import Loss
from reprieve.pytorch.script.restored import Restored
from reprieve.pytorch.script.survey import Survey, Surveys, script_frames
from reprieve.util.log import log

# The time that one look may spend on comparing objects. The code is analysed only once.
_THOROUGH_S = 0.05
_AT_SAVE_S = 0.0003
_LOOK_GROWTH = 8  # Looks come in pairs of steps, each pair this many times later than the last.


class ScriptInspector:
    """A guard builds this on entry, while the frame with its `with` statement is on the stack.

    `reached` returns the ids of the objects that a resume restores, and `saved` the values of the
    state. `is_ignored` says whether the setting `ignore` lists a name.
    """

    def __init__(
        self,
        progress: Progress,
        state: Mapping[str, object],
        *,
        reached: Callable[[], Collection[int]],
        saved: Callable[[], Iterable[object]],
        is_ignored: Callable[[str], bool],
    ) -> None:
        self._progress, self._is_ignored = progress, is_ignored
        self.surveys = Surveys(lambda: Restored(reached(), saved))
        self._first_step: int | None = None
        self._due = 0
        self._is_in_pair = self._has_suspects = False
        self._named: set[object] = set()
        self._has_failed = False
        self._aliases: Aliases | None = None
        with self._contained():
            package = self.surveys.entry.package
            for frame in script_frames(package)[-1:]:
                self._aliases = Aliases(frame, package, state)

    def at_step(self) -> int | None:
        """Called in each step that takes the slow path. Returns the next step that has to."""
        step = self._progress.steps
        if self._first_step is None:
            self._first_step = step
        if step >= self._due:
            taken = step - self._first_step
            # An object that each epoch makes anew shows a change only from one step to the next.
            is_first_of_pair = not self._is_in_pair
            self._due = step + 1 if is_first_of_pair else step + taken * _LOOK_GROWTH
            survey = self._look(_THOROUGH_S)
            if survey and taken:
                self._warn(survey.losses, survey)
            self._is_in_pair = is_first_of_pair and survey is not None and survey.is_in_loop
            self._has_suspects = survey is not None and survey.has_suspects
        # A script with nothing to watch is looked at again only when a step is slow anyway.
        is_wanted = self._is_in_pair or self._has_suspects
        return self._due if is_wanted and not self._has_failed else None

    def at_save(self, *, is_last: Callable[[], bool]) -> None:
        """Called on the training thread, just before the state is captured for a save.

        `is_last` says whether the attempt stops with this save.
        """
        if self._first_step is None:
            return
        survey = self._look(_THOROUGH_S if is_last() else _AT_SAVE_S)
        if survey is None:
            return
        if self._progress.steps > self._first_step:
            self._warn(survey.losses, survey)
        elif is_last():  # There will be no second step to compare with.
            self._warn([*survey.losses, *survey.likely_losses()], survey)

    def at_exit(self, *, is_trial: bool) -> None:
        """Called when the guarded block has come to its end without an error.

        `is_trial` says that the run is one of a study, whose next attempt will enter it again.
        """
        progress = self._progress
        is_resumed = progress.finished or (self._first_step or progress.steps + 1) > 1
        self._first_step = None  # Nothing is lost once the run has finished.
        if is_resumed and (names := self._needed_after(finished=progress.finished)):
            log.warning("%s", unbound.explanation(names, finished=progress.finished))
        elif is_trial and (names := self._needed_after(finished=True, in_rerun=True)):
            with inexact.saving():  # Not even `strict` may cost the last checkpoint.
                inexact.warn(unbound.rerun_finding(names))

    def _needed_after(self, *, finished: bool, in_rerun: bool = False) -> list[str]:
        entry = self.surveys.entry
        with self._contained():
            for frame in entry.frames()[:1]:
                offset = entry.offset_in(frame) or 0
                names = unbound.needed_after(
                    frame, entry.package, offset, finished=finished, in_rerun=in_rerun
                )
                return [name for name in names if not self._is_ignored(name)]
        return []

    def _look(self, seconds: float) -> Survey | None:
        progress = self._progress
        if not self._has_failed:
            with self._contained():
                moment = progress.steps, (progress.epoch, progress.last_boundary)
                return self.surveys.look(moment, seconds)
        return None

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A fault in the analysis must not end the training.
            self._has_failed = True
            log.warning(
                "the script's variables could not be checked (%s), so a resume may lose some "
                "without a warning; test it with reprieve drill",
                type(error).__name__,
            )

    def _warn(self, losses: Iterable[Loss], survey: Survey) -> None:
        new = [loss for loss in losses if loss.key not in self._named]
        if aliases := self._aliases:
            new = [loss for loss in new if not aliases.restores(loss, self.surveys.entry.frames)]
        self._named.update(loss.key for loss in new)
        new = [
            loss for loss in new if not any(map(self._is_ignored, wording.ignorable_names(loss)))
        ]
        if new:
            inexact.warn(wording.finding(wording.distinct(new), survey.state_name))
