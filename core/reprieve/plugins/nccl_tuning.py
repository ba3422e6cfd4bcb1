"""Sets for the workers of `reprieve run` what large jobs set by hand for NCCL and CUDA."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess

from reprieve import dry_run
from reprieve.errors import describe
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.plugin_settings import Tuning
from reprieve.settings import Settings
from reprieve.util.log import log

_APPLIED = "_REPRIEVE_TUNED"  # from the launcher: the variables that it has set
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_ALLOCATORS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_EXPANDABLE = re.compile(r"\s*expandable_segments\s*:\s*true\s*", re.IGNORECASE)
# With -n, sudo fails where it would ask for a password.
_BOOST = ("sudo", "-n", "nvidia-smi", "boost-slider", "--vboost", "1")
_CAPABILITY = ("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")


def _ask(*command: str) -> str:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=10, check=False
    )
    if done.returncode:
        raise OSError((done.stderr + done.stdout).strip()[:200] or f"status {done.returncode}")
    return done.stdout


def capability() -> float | None:
    """Of this node's oldest GPU. Asking torch would start CUDA in the launcher."""
    try:
        return min(map(float, _ask(*_CAPABILITY).split()))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def wanted(tuning: Tuning) -> dict[str, str]:
    found: dict[str, object] = {"TORCH_NCCL_HIGH_PRIORITY": 1}
    if max(tuning.tensor, tuning.context) > 1:
        # Before Blackwell, a collective overlaps a kernel only if they are launched in order.
        found[_CONNECTIONS] = 32 if (capability() or 0) >= 10 else 1
    for way in ("FWD", "BWD") if tuning.layernorm_margin else ():
        found[f"NVTE_{way}_LAYERNORM_SM_MARGIN"] = tuning.layernorm_margin
    if tuning.pipeline > 1 and tuning.chunk:
        found["NCCL_P2P_NET_CHUNKSIZE"] = tuning.chunk
    if tuning.user_buffers:
        found |= {"NCCL_NVLS_ENABLE": 1, "NCCL_CTA_POLICY": 1}
    return {name: str(value) for name, value in found.items()}


class Plugin:
    def __init__(self, settings: Settings) -> None:
        assert settings.tune is not None
        self._tuning, self._first = settings.tune, True

    @functools.cached_property
    def _wanted(self) -> dict[str, str]:
        return wanted(self._tuning)

    @hookimpl
    def reprieve_prepare_worker(self, job: Job, environ: dict[str, str]) -> None:
        tuning, first, self._first = self._tuning, self._first, False
        speaks = first and job.node == 0
        new = {name: value for name, value in self._wanted.items() if not environ.get(name)}
        if speaks:
            said = (f"{n}={new[n]}" if n in new else f"{n} is yours" for n in self._wanted)
            log.info("tuned: %s", ", ".join(said))
        environ |= new | {_APPLIED: ",".join(new)}
        for name in _ALLOCATORS if tuning.user_buffers or tuning.cuda_graphs else ():
            options = environ.get(name, "").split(",")
            kept = [option for option in options if not _EXPANDABLE.fullmatch(option)]
            if kept != options:
                environ[name] = ",".join(kept)
                if not kept:
                    del environ[name]
                if speaks:
                    why = "user buffers and CUDA graphs need memory that stays where it is"
                    log.warning("expandable_segments:True is taken out of %s: %s", name, why)
        if first and tuning.boost and not dry_run.scratch():
            try:
                _ask(*_BOOST)
            except (OSError, subprocess.TimeoutExpired) as error:
                log.warning("node %d has no voltage boost: %s", job.node, describe(error))

    @hookimpl
    def reprieve_on_start(self, job: Job) -> None:
        if job.rank == 0 and _APPLIED not in os.environ:
            log.warning("tune comes too late in a script; give it as `reprieve run --tune ...`")


def check(settings: Settings) -> list[Finding]:
    tuning, found = settings.tune, []
    assert tuning is not None
    if tuning.chunk and tuning.pipeline == 1:
        problem = "a chunk size has no effect without pipeline parallelism"
        found.append(Finding("tune", problem, "add pp=N, or take chunk out"))
    is_yours = os.environ.get(_CONNECTIONS) and _CONNECTIONS not in os.environ.get(_APPLIED, "")
    if max(tuning.tensor, tuning.context) > 1 and not is_yours and capability() is None:
        problem = (
            "nvidia-smi does not give the GPU's generation here, so one before 10.0 is assumed"
        )
        found.append(Finding("tune", problem, f"for a later one, set {_CONNECTIONS}=32"))
    if tuning.boost and not (shutil.which("sudo") and shutil.which("nvidia-smi")):
        problem = "the voltage boost needs sudo and nvidia-smi, and they are not both on PATH"
        found.append(Finding("tune", problem, "take boost out, unless the nodes have them"))
    return found
