"""Decides when a worker has taken so long that it counts as hung.

Each phase of a guard has a time limit. A limit that the user has not given starts at a generous
default, and is then learned from the longest time that the run has spent in that phase.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from reprieve.cluster import worker_status
from reprieve.cluster.worker_status import Phase
from reprieve.launcher.messages import Activity, Hang, NodeStatus
from reprieve.launcher.worker import Worker
from reprieve.util.clock import AwakeClock

FLAGS = {
    Phase.STARTUP: "startup-timeout",
    Phase.STEP: "step-timeout",
    Phase.SAVE: "save-timeout",
    Phase.EVALUATION: "eval-timeout",
}
DEFAULT_S = {Phase.STARTUP: 1800, Phase.STEP: 300, Phase.SAVE: 1800, Phase.EVALUATION: 3600}
# A learned limit is this many times the longest time seen, and no less than `_SHORTEST_S`.
_MARGIN = 5
_SHORTEST_S = {Phase.STARTUP: 600, Phase.STEP: 60, Phase.SAVE: 120, Phase.EVALUATION: 600}
_STEPS_TO_LEARN = 100
# Anything shorter may be only the pause between two passes over a loader.
_SHORTEST_EVALUATION_S = 10
# A guard whose heartbeat has paused for this long is taken to be silent.
_SILENT_S = 2.0


class Limits:
    """The time limit of each phase. `given` has the user's limits, and None for the others."""

    def __init__(self, given: Mapping[Phase, float | None]) -> None:
        # The keys are the names of phases in lower case, as the journal has them.
        self.longest: dict[str, float] = {}
        self._given = given
        self._hung_at = -1  # The step of the last hang.

    def note_longest(self, longest: Mapping[str, float]) -> None:
        for name, seconds in longest.items():
            self.longest[name] = max(seconds, self.longest.get(name, 0))

    def note_hang(self, step: int) -> None:
        self._hung_at = max(self._hung_at, step)

    def learn(self, phase: Phase, seconds: float) -> None:
        """Take in that a worker has spent `seconds` in `phase` without making progress."""
        # Nothing is learned of saves here, since a guard reports how long a whole save took.
        is_real_evaluation = phase is Phase.EVALUATION and seconds > _SHORTEST_EVALUATION_S
        if phase in (Phase.STARTUP, Phase.STEP) or is_real_evaluation:
            self.note_longest({phase.name.lower(): round(seconds, 1)})

    def of(self, phase: Phase, step: int) -> float:
        """Return the limit in seconds for a worker that is in `phase` at `step`."""
        if phase is Phase.PLUGIN:
            # Calls of plugins are too rare to learn from.
            evaluation = self._given[Phase.EVALUATION] or DEFAULT_S[Phase.EVALUATION]
            return max(evaluation, self.of(Phase.STEP, step))
        if (given := self._given[phase]) is not None:
            return given
        longest = self.longest.get(phase.name.lower())
        if longest is None:
            return DEFAULT_S[phase]
        floor = _SHORTEST_S[phase] if self._can_trust_longest(phase, step) else DEFAULT_S[phase]
        return max(floor, _MARGIN * longest)

    def _can_trust_longest(self, phase: Phase, step: int) -> bool:
        if phase is Phase.STEP and step < _STEPS_TO_LEARN:
            return False
        # A learned limit may have taken a rare, slow step for a hang. So the default applies again
        # until the run is past that step. Every start-up comes before it.
        return self._hung_at < (0 if phase is Phase.STARTUP else step)


class ProgressTimer:
    """Measures how long one worker has been at the same place."""

    def __init__(self, limits: Limits, now: float) -> None:
        self._limits = limits
        self._progress: object = None
        self._phase = Phase.STARTUP
        self._since = now

    def pause(self) -> None:
        """Note that the worker is between guards, where no limit applies."""
        self._progress, self._phase = None, Phase.OUTSIDE

    def overdue(
        self, now: float, progress: object, step: int, phases: Collection[Phase]
    ) -> tuple[Phase, float] | None:
        """Return the phase and its limit if `progress` has stayed the same for longer than that.

        `phases` are those of all ranks, and the longest of their limits applies. A rank that waits
        for another rank's evaluation is not hung.
        """
        phase = max(phases, key=lambda each: (self._limits.of(each, step), each))
        if phase is Phase.STARTUP:
            progress = None  # Start-up is one stretch, though loading a checkpoint sets the step.
        if (progress, phase) != (self._progress, self._phase):
            self._limits.learn(self._phase, now - self._since)
            self._progress, self._phase, self._since = progress, phase, now
        limit = self._limits.of(phase, step)
        return (phase, limit) if now - self._since > limit else None


class HangDetector:
    """Watches the counters of this node's workers. `check` must be called on every tick."""

    def __init__(self, workers: Sequence[Worker], limits: Limits, clock: AwakeClock) -> None:
        self._workers, self._clock = workers, clock
        self._timers = {worker: ProgressTimer(limits, clock.now) for worker in workers}
        self._beat_counts = dict.fromkeys(workers, 0)
        self._beat_times = dict.fromkeys(workers, clock.now)

    def status(self) -> NodeStatus:
        running = [worker for worker in self._workers if worker.running]
        activity = {
            worker.rank: Activity(
                beats=worker.counters[worker_status.BEATS], busy=worker.counters[worker_status.BUSY]
            )
            for worker in running
            if worker.guard is not None
        }
        return NodeStatus(phases=sorted({worker.phase for worker in running}), activity=activity)

    def check(self, phases: Collection[Phase]) -> Hang | None:
        """Return the first hang among the workers. `phases` are those of the ranks of all nodes."""
        limited_phases = set(phases) - {Phase.OUTSIDE}
        hangs = []
        for worker in self._workers:
            self._note_heartbeat(worker)
            phase = worker.phase
            if phase is Phase.OUTSIDE:
                self._timers[worker].pause()
            elif worker.running:
                # The worker may have entered a guard since `phases` were read.
                hangs.append(self._check(worker, limited_phases or {phase}))
        return next((hang for hang in hangs if hang is not None), None)

    def _check(self, worker: Worker, phases: Collection[Phase]) -> Hang | None:
        steps = worker.steps
        progress = (steps, worker.counters[worker_status.POINT])
        overdue = self._timers[worker].overdue(self._clock.now, progress, steps, phases)
        # In a script with no guard, nothing says when start-up is over.
        if overdue is None or not worker.uses_guard:
            return None
        phase, limit = overdue
        # The limit for a plugin's call has no flag of its own.
        return Hang(flag=FLAGS.get(phase, FLAGS[Phase.EVALUATION]), limit=limit)

    def _note_heartbeat(self, worker: Worker) -> None:
        beats = worker.counters[worker_status.BEATS]
        if beats != self._beat_counts[worker] or not worker.in_guard:
            self._beat_counts[worker], self._beat_times[worker] = beats, self._clock.now

    def is_silent(self, worker: Worker, hang: Hang) -> bool:
        """Return whether the heartbeat of the worker's guard had ceased by the time of `hang`."""
        # Under a very short limit, the silence cannot have lasted for `_SILENT_S` yet.
        return self._clock.now - self._beat_times[worker] >= min(_SILENT_S, hang.limit / 2)
