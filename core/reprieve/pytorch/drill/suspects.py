"""What a drill records of the script itself, and its side of a trial that puts values back."""

from __future__ import annotations

import contextlib
import math
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reprieve.pytorch.data.progress import Progress
from reprieve.pytorch.drill import digests, put_back, visible
from reprieve.pytorch.drill.put_back import Kept
from reprieve.pytorch.script import values, wording
from reprieve.pytorch.script.losses import Loss, RestartedLoop
from reprieve.pytorch.script.restored import Restored
from reprieve.pytorch.script.scope import Scope
from reprieve.pytorch.script.survey import Survey, Surveys, script_frames
from reprieve.pytorch.state.train_state import TorchState


class Suspects:
    """`trial` has the names whose values are kept at each save, in `folder`, and then put back."""

    def __init__(
        self, state: TorchState, progress: Progress, trial: Sequence[str], folder: Path
    ) -> None:
        self._state, self._progress, self._trial, self._folder = state, progress, trial, folder
        self._surveys = Surveys(self._restored, hosted=progress.hosted)
        self._for_first_draw: list[Kept] = []

    def _restored(self) -> Restored:
        ids = self._state.reached()
        return Restored(ids, self._state.live_objects)

    def _visible(self) -> visible.Visible:
        package = self._surveys.entry.package
        scopes = [Scope(frame, package) for frame in script_frames(package)]
        return visible.Visible(scopes, self._state.live_objects())

    def _survey(self) -> Survey | None:
        progress = self._progress
        if not progress.hosted:
            with contextlib.suppress(Exception):  # The guard warns if the analysis fails.
                moment = progress.steps, (progress.epoch, progress.last_boundary)
                return self._surveys.look(moment, math.inf)
        return None

    def _located(self, survey: Survey, losses: Sequence[Loss]) -> Iterator[tuple[Loss, object]]:
        scopes = survey.scopes(self._surveys.entry.frames())
        for loss in losses:
            if scope := scopes.get(loss.origin.code):
                yield (
                    loss,
                    scope.value(loss.index if isinstance(loss, RestartedLoop) else loss.path),
                )

    def observe(self) -> dict[str, Any]:
        """Return these fields of a trace record:

        suspects  The `kind`, `problem` and `remedy` of each thing that the analysis finds lost.
        counters  The `name`, `function` and `value` of each loop's index that starts anew.
        roles     What each model, optimizer, generator and the like outside the state is.
        unsaved   The digests of those, apart from the generators.
        values    Under a framework, the digests of the small values outside the state.
        """
        fields: dict[str, Any] = {
            name: {} for name in ("suspects", "counters", "roles", "unsaved", "values")
        }
        seen = self._visible()
        for name, (scope, path) in seen.found.items():
            value = scope.value(path)
            if role := seen.role(value):
                fields["roles"][name] = role
            if role and role != "generator":
                fields["unsaved"] |= digests.of_value(name, value)
            elif self._progress.hosted and visible.is_small_value(value):
                is_number = type(value) in values.SCALARS
                fields["values"][name] = value if is_number else [digests.single_hash(value)]
        if survey := self._survey():
            for loss, value in self._located(survey, survey.losses):
                kind = loss.function if isinstance(loss, RestartedLoop) else "variable"
                fields["suspects"][loss.name] = {
                    "kind": kind,
                    "problem": wording.problem([loss]),
                    "remedy": wording.remedy([loss], survey.state_name),
                }
                if isinstance(loss, RestartedLoop) and type(value) is int:
                    counter = {"name": str(loss.index), "function": kind, "value": value}
                    fields["counters"][f"{loss.name}:{loss.origin.line}"] = counter
        return fields

    def before_save(self) -> None:
        """Keep the values that the trial is about."""
        if not self._trial:
            return
        restored, kept = self._restored(), []
        if survey := self._survey():
            wanted = [each for each in survey.all_suspected() if each.name in self._trial]
            kept += [put_back.of_loss(*pair, restored) for pair in self._located(survey, wanted)]
        elif self._progress.hosted:
            found = self._visible().found
            kept += [put_back.of_path(*found[n], restored) for n in self._trial if n in found]
        self._folder.mkdir(exist_ok=True)
        self._file().write_bytes(pickle.dumps([each for each in kept if each]))

    def after_load(self) -> None:
        """Arrange for the values that were kept at this checkpoint to come back."""
        if not (self._trial and self._file().exists()):
            return
        # An earlier attempt of this same drill wrote the file, in the drill's private folder.
        kept = pickle.loads(self._file().read_bytes())
        if self._progress.hosted:
            self._for_first_draw = kept
        else:
            put_back.at_loop_heads(kept, self._surveys.entry.package)

    def before_draw(self) -> None:
        kept, self._for_first_draw = self._for_first_draw, []
        found = self._visible().found if kept else {}
        for each in kept:
            if str(each.path) in found:
                each.restore(found[str(each.path)][0], {})

    def _file(self) -> Path:
        return self._folder / f"{self._progress.steps}.pickle"
