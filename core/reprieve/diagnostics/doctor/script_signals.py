"""Checks that the warning of a batch script's `--signal` reaches Python, and leaves time to save.

Both checks raise ValueError if the script has a `--signal` or a `--time` that cannot be read.
"""

from __future__ import annotations

import contextlib
import math
import signal
from collections.abc import Iterator, Mapping, Sequence

from reprieve.cluster import sbatch
from reprieve.cluster.sbatch import Place
from reprieve.diagnostics.doctor.find_command import TrainingCommand
from reprieve.diagnostics.doctor.script_flags import Directives, integer_flag
from reprieve.diagnostics.doctor.shell import Command
from reprieve.event import Finding
from reprieve.settings import Settings
from reprieve.util import units

# `accelerate launch` starts several ranks through torchrun.
_TORCHRUN_LAUNCHERS = ("torchrun", "accelerate")
_TORCHRUN_SHUTDOWN_TIMEOUT_S = 30


def check_delivery(
    directives: Directives,
    training: TrainingCommand,
    commands: Sequence[Command],
    settings: Settings,
) -> Iterator[Finding]:
    """Check that the warning reaches the training command, and kills nothing on its way."""
    warning, place = _warning_of(directives), training.place
    handler: list[Command] = []
    if warning and warning.to_shell:
        handler = trap_for(warning.signal, commands) or []
    # A shell runs a trap only between two commands or during `wait`. So a trap cannot pass a signal
    # on to a command that runs in the foreground.
    forwarded = _signal_sent_by(handler) if training.outer.is_background else None
    is_trapped_in_nested_shell = (
        warning is not None and trap_for(warning.signal, training.outer.nested) is not None
    )
    reaches_torchrun = training.launcher in _TORCHRUN_LAUNCHERS and not is_trapped_in_nested_shell
    yield from sbatch.check_warning(
        warning,
        place,
        limit=sbatch.duration(directives["time"] or "") if "time" in directives else math.inf,
        signals=settings.signals,
        torchrun=" ".join(training.words) if reaches_torchrun else None,
        traps=forwarded is not None,
    )

    waits = [command for command in [*commands, *handler] if command.program == "wait"]
    if forwarded is signal.SIGTERM and place is Place.STEP and handler[0].program != "scancel":
        problem = "the script's trap passes SIGTERM to srun, which answers by killing its tasks"
        yield Finding("signal", problem, "drop the trap, and the B: in --signal")
    elif forwarded and len(waits) < 2:
        problem = "`wait` returns at the signal, so the script ends during the save"
        yield Finding("signal", problem, "wait once more in the trap")

    has_unprotected_shell = training.has_shell_parent and not is_trapped_in_nested_shell
    if warning and not warning.to_shell and place is Place.STEP and has_unprotected_shell:
        problem = f"the shell between srun and Python dies of {warning.signal.name}"
        yield Finding("shell", problem, "start Python with exec")


def check_timers(
    directives: Directives,
    training: TrainingCommand,
    variables: Mapping[str, str],
    settings: Settings,
) -> Iterator[Finding]:
    """Check that neither the time limit nor a launcher kills the job before the grace is over."""
    grace_is = f"grace is {settings.grace:g} s"
    warning = _warning_of(directives)
    if warning and warning.lead < settings.grace:
        problem = f"{grace_is}, but the warning may come only {warning.lead} s before the limit"
        yield Finding("timer", problem, "lengthen the lead in --signal, or shorten grace")
    if training.launcher == "accelerate" and integer_flag(training.words, "--num-processes") == 1:
        problem = f"{grace_is}, but accelerate launch kills a lone worker 5 s after SIGTERM"
        yield Finding("timer", problem, "start it with python")
    elif training.launcher in _TORCHRUN_LAUNCHERS:
        # The variable is read as if it were a last flag, so that a real flag wins over it.
        exported = variables.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _TORCHRUN_SHUTDOWN_TIMEOUT_S)
        words = [*training.words, f"--shutdown-timeout={exported}"]
        timeout = integer_flag(words, "--shutdown-timeout")
        if timeout is not None and timeout < settings.grace:
            problem = f"{grace_is}, but torchrun kills its workers after {timeout} s"
            yield Finding("timer", problem, "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT to match")


def trap_for(number: signal.Signals, commands: Sequence[Command]) -> list[Command] | None:
    """Return the commands of the last trap for a signal, or None if the signal is not trapped."""
    for command in reversed(commands):
        if command.program == "trap" and number in map(_signal_named, command.words[2:]):
            return command.nested
    return None


def _warning_of(directives: Directives) -> sbatch.Warning | None:
    return sbatch.warning(directives["signal"] or "") if "signal" in directives else None


def _signal_sent_by(handler: Sequence[Command]) -> signal.Signals | None:
    """Return the signal that the commands of a trap send on, or None if they send none."""
    for command in handler:
        if command.program in ("kill", "pkill", "scancel"):
            # The signal may be written as `-USR1`, `-s USR1` or `--signal=USR1`.
            for word in command.words[1:3]:
                if number := _signal_named(word.rpartition("=")[2].lstrip("-")):
                    return number
            return signal.SIGTERM
    return None


def _signal_named(word: str) -> signal.Signals | None:
    with contextlib.suppress(ValueError):
        return units.one_signal(word)
    return None
