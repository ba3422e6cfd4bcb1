"""The batch script."""

from __future__ import annotations

import math
from collections.abc import Sequence

from reprieve.requeue import VERDICT_VARIABLE
from reprieve.schedulers import sbatch
from reprieve.submission.request import Request, quoted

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

# A guard requeues the job itself. It also leaves word, for when it cannot reach scontrol.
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


def script(request: Request, passed: Sequence[sbatch.Option], *, warn: bool) -> str:
    """`passed` are the user's other options. They win over the ones that are chosen here."""
    given = dict(passed)
    chosen: dict[str, str | None] = {"job-name": request.name}
    for name, value in (("nodes", request.nodes), ("gpus-per-node", request.gpus)):
        if value is not None:
            chosen[name] = value
    if not any(name.startswith("ntasks") for name in given):
        # One rank for each GPU, unless a launcher starts the ranks.
        gpus = sbatch.count(chosen, "gpus-per-node") or sbatch.count(given, "gres")
        chosen["ntasks-per-node"] = str(1 if request.launcher else gpus or 1)
    if request.limit is not None:
        chosen["time"] = clock(request.limit)
    if warn:
        # torchrun dies of USR1.
        chosen["signal"] = f"{'TERM' if request.launcher else 'USR1'}@{request.lead}"
    if "no-requeue" not in given:
        chosen["requeue"] = None
    chosen["open-mode"] = "append"
    options = [*((name, value) for name, value in chosen.items() if name not in given), *passed]

    lines = ["#!/bin/bash", *(sbatch.directive(name, value) for name, value in options), ""]
    if warn:
        lines.append(f"export REPRIEVE_GRACE=${{REPRIEVE_GRACE:-{request.lead}}}")
        if request.launcher:
            lines.append(f"export TORCH_ELASTIC_SHUTDOWN_TIMEOUT={request.lead}")
    if given.get("cpus-per-task"):
        lines.append("export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # some srun versions need it")
    lines.append(_BEFORE)
    if request.launcher == "torchrun" and request.nodes not in (None, "1"):
        lines.append(_RENDEZVOUS)
    if request.setup:
        lines += ["set -e", *request.setup, "set +e", ""]
    command = " ".join(map(quoted, request.command))
    if ":" in request.command:  # srun would take it for the start of another job step
        command = f"bash -c {quoted(f'exec {command}')}"
    lines.append(f"srun --export=ALL --kill-on-bad-exit=1 {command}")
    return "\n".join([*lines, _AFTER.format(retries=request.retries)])
