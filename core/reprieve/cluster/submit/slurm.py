"""The batch script."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from reprieve.cluster import sbatch
from reprieve.cluster.requeue import VERDICT_VARIABLE
from reprieve.cluster.submit.request import Request, quoted, setting_up

_BEFORE = f"""\
job=${{SLURM_ARRAY_JOB_ID:+${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID}}
job=${{job:-$SLURM_JOB_ID}}
failures=$PWD/.reprieve-$job.failures
verdict=$PWD/.reprieve-$job.verdict
rm -f "$verdict"
export {VERDICT_VARIABLE}=$verdict
"""
_RENDEZVOUS = """\
export PET_NNODES=$SLURM_JOB_NUM_NODES PET_RDZV_BACKEND=c10d PET_RDZV_ID=$job
export PET_RDZV_ENDPOINT=$(hostname):$((20000 + SLURM_JOB_ID % 10000))
"""
_AFTER = """\
status=$?

# The guard or the launcher requeues the job itself, and leaves word in case it cannot.
word=$(cat "$verdict" 2>/dev/null)
rm -f "$verdict"
count=$(( $(cat "$failures" 2>/dev/null) + 1 ))
case $word:$status in
  again:*) scontrol requeue Incomplete "$job" ;;
  stop:* | :0 | :75 | :130) rm -f "$failures" ;;
  *)
    if [ "$count" -le {retries} ] && echo "$count" >"$failures"; then
      echo "reprieve: the job failed with status $status; retry $count of {retries}" >&2
      scontrol requeue Incomplete "$job"
    else
      rm -f "$failures"
    fi ;;
esac
exit $status
"""


def clock(seconds: float) -> str:
    """Slurm rounds a limit up to whole minutes."""
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours // 24}-" * (hours >= 24) + f"{hours % 24:02d}:{minutes:02d}:00"


def options(
    request: Request, passed: Sequence[sbatch.Option], *, warn: bool
) -> list[sbatch.Option]:
    """`passed` are the user's other options. They win over the ones that are chosen here."""
    given = dict(passed)
    chosen: dict[str, str | None] = {"job-name": request.name}
    for name, value in (("nodes", request.nodes), ("gpus-per-node", request.gpus)):
        if value is not None:
            chosen[name] = value
    if not _sets_tasks(given):
        launched = request.launcher or request.supervised()
        chosen["ntasks-per-node"] = str(1 if launched else _gpus(chosen | given) or 1)
    if request.limit is not None:
        chosen["time"] = clock(request.limit)
    if warn:
        chosen["signal"] = f"USR1@{request.lead}"
    if "no-requeue" not in given:
        chosen["requeue"] = None
    chosen["open-mode"] = "append"
    return [*((name, value) for name, value in chosen.items() if name not in given), *passed]


def _sets_tasks(given: Mapping[str, str | None]) -> bool:
    return any(name.startswith("ntasks") for name in given)


def _gpus(given: Mapping[str, str | None]) -> int | None:
    """On each node."""
    spread = (sbatch.count(given, "gpus") or 0) // (sbatch.count(given, "nodes") or 1)
    each = (sbatch.count(given, name) for name in ("gpus-per-node", "gres", "gpus-per-task"))
    return next(filter(None, [*each, spread]), None)


def script(request: Request, passed: Sequence[sbatch.Option], *, warn: bool) -> str:
    chosen = options(request, passed, warn=warn)
    given = dict(chosen)
    lines = ["#!/bin/bash", *(sbatch.directive(name, value) for name, value in chosen), ""]
    if warn:
        lines.append(f"export REPRIEVE_GRACE=${{REPRIEVE_GRACE:-{request.lead}}}")
    lines += (f"export {name}={quoted(value)}" for name, value in request.variables.items())
    if given.get("cpus-per-task"):
        lines.append("export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # some srun versions need it")
    # Whoever asks for tasks means each of them to be a rank.
    supervised = (
        None if _sets_tasks(dict(passed)) and not request.launcher else request.supervised()
    )
    if (supervised or request.launcher) and (gpus := _gpus(given)):
        lines.append(f"export PET_NPROC_PER_NODE={gpus}")
    if request.launcher and not supervised and warn:
        lines.append(f"export TORCH_ELASTIC_SHUTDOWN_TIMEOUT={request.lead}")
    lines.append(_BEFORE)
    if request.launcher == "torchrun" and not supervised and request.nodes not in (None, "1"):
        lines.append(_RENDEZVOUS)
    lines += setting_up(request)
    command = " ".join(map(quoted, supervised or request.command))
    # Every process of the step is warned, and a shell or a launcher on the way would die of it.
    shield = not supervised and given.get("signal") and sbatch.warning(given["signal"] or "")
    if shield and shield.signal.name.startswith("SIGUSR"):
        command = "bash -c " + quoted(f'trap "" {shield.signal.name[3:]}; exec {command}')
    elif ":" in request.command:  # srun would take it for the start of another job step
        command = "bash -c " + quoted(f"exec {command}")
    # Launchers see to each other. Slurm's kill can also be late, and hit the next attempt's step.
    lines.append(f"srun --export=ALL --kill-on-bad-exit={int(not supervised)} {command}")
    return "\n".join([*lines, _AFTER.format(retries=request.retries)])
