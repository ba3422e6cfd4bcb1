"""Confirms by experiment which of the script's variables make a resumed run differ.

A *trial* is a further run that stops where the failed one did. At each resume, the guard puts back
the values that some variables had at the stop. If the run then agrees with the baseline, they are
the cause, and more trials weed out those among them that are not needed for that.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from reprieve import dry_run
from reprieve.diagnostics.drill.comparison import Comparison, Difference
from reprieve.diagnostics.drill.results import DrillFailure
from reprieve.diagnostics.drill.traced_run import Command, TracedRun
from reprieve.diagnostics.drill.traces import Trace

_MAX_TRIALS = 16


@attrs.define(kw_only=True)
class Trials:
    """Experiments on the first `difference` of the run `interrupted`."""

    command: Command
    baseline: Trace
    interrupted: Trace
    difference: Difference
    comparison: Comparison
    _count: int = 0

    def confirm(self, suspects: Sequence[str]) -> list[str]:
        """Return the suspects that are needed to make the runs agree, or none if all fail to."""
        if not suspects or not self._agrees_with(suspects):
            return []
        needed, groups = list(suspects), [list(suspects)]
        while groups and self._count < _MAX_TRIALS:
            group = groups.pop()
            rest = [name for name in needed if name not in group]
            if self._agrees_with(rest):
                needed = rest
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return needed

    def _agrees_with(self, names: Sequence[str]) -> bool:
        self._count += 1
        self.command.show_progress(
            f"trying a resume that puts back {', '.join(names) or 'nothing'}"
        )
        record = self.difference.record
        starts = self.interrupted.select("start", rank=0)
        steps = {each["step"] for each in starts if each["attempt"] <= record["attempt"]} - {0}
        stops = [
            dry_run.Fault(
                name="all", step=step, moment=dry_run.BEFORE_SAFE_POINT, rank=dry_run.EVERY_RANK
            )
            for step in sorted(steps)
        ]
        # A run that is stopped at its last step would not get to the end of its block.
        last_step = record["step"] + (record["at"] == "end")
        run = TracedRun(self.command, dry_run.Plan(last_step, stops, names))
        try:
            for _ in range(len(stops) + 1):
                if not run.trace.select("end"):
                    run.launch()
                    run.check_launch()
        except DrillFailure:
            return False
        has_ended = bool(run.trace.select("end"))
        return has_ended and self.comparison.first_difference(self.baseline, run.trace) is None
