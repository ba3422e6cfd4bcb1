"""Nsight Systems: the launcher wraps the chosen ranks, and the window opens the capture range."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from reprieve.errors import describe
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.plugins.profiling import window
from reprieve.settings import Settings
from reprieve.util.log import log

# From the launcher, to every rank: its report's path, if any, and why nsys is left out, if it is.
_REPORT, _FAULT = "_REPRIEVE_NSYS_REPORT", "_REPRIEVE_NSYS_FAULT"
_UNDER_NSYS = "NSYS_PROFILING_SESSION_ID"
_TRIAL_S = 60


class Plugin(window.Tool):
    _discards = True  # the environment, which a report would otherwise hold with all its keys

    def _command(self, report: Path) -> list[str]:
        return [
            *("nsys", "profile", f"--trace={','.join(self.settings.nsys_traces)}"),
            *("--capture-range=cudaProfilerApi", "--capture-range-end=stop"),
            # Training goes on after the window. Sampling needs rights that clusters seldom give.
            *("--kill=none", "--wait=primary", "--sample=none", "--cpuctxsw=none"),
            *["--discard-environment=true"] * self._discards,
            f"--output={str(report).replace('%', '%%')}",
        ]

    @functools.cached_property
    def _fault(self) -> str:
        """An nsys that cannot start would take its rank along, so it is tried first."""
        fault = "".join(finding.problem for finding in check(self.settings))
        try:
            fault = fault or self._try_both_ways()
        except (OSError, subprocess.TimeoutExpired) as error:
            fault = f"nsys cannot be run ({describe(error)})"
        if fault:
            log.warning("%s; the ranks run without it", fault)
        return fault

    def _try_both_ways(self) -> str:
        if not self._try():
            return ""
        self._discards = False
        if not (fault := self._try()):
            log.warning(
                "this nsys has no --discard-environment, so its reports hold the job's variables "
                "and any secrets in them; do not share them, or use a newer nsys"
            )
        return fault

    def _try(self) -> str:
        # Output to a file: a pipe would be held open by the agent that nsys leaves for a moment.
        with tempfile.TemporaryDirectory() as folder, Path(folder, "said").open("w+") as said:
            status = subprocess.call(
                [*self._command(Path(folder, "trial")), "true"],
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                timeout=_TRIAL_S,
            )
            said.seek(0)
            words = " ".join(said.read(300).split())
        return f"nsys fails with status {status} ({words})" if status else ""

    @hookimpl
    def reprieve_prepare_worker(
        self, job: Job, command: list[str], environ: dict[str, str], logs: Path
    ) -> None:
        environ[_REPORT] = ""
        if not window.is_chosen(self.settings, job.rank):
            return
        if self._fault:
            environ[_FAULT] = self._fault
            return
        name = f"job-{job.job_id or os.getpid()}_{socket.gethostname()}_rank-{job.rank}"
        name = re.sub(r"[^\w-]", "-", name)  # nsys takes what follows a dot for a suffix
        logs.mkdir(parents=True, exist_ok=True)
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        report = logs / next(each for each in names if not any(logs.glob(f"{each}.*")))
        command[:0] = self._command(report)
        environ[_REPORT] = str(report)

    def begin(self, step: int) -> bool:
        import torch

        from reprieve.plugins.profiling import recording

        if not (os.environ.get(_REPORT) or _UNDER_NSYS in os.environ):
            return False  # the start has said why
        if not torch.cuda.is_available():
            log.warning("nsys records nothing, as there is no GPU; use profile_with=torch")
            return False
        shapes = "shapes" in self.settings.profile_with
        self._operators = recording.Recording(
            torch.autograd.profiler.emit_nvtx(record_shapes=shapes)
        )
        with contextlib.ExitStack() as stack:
            torch.cuda.synchronize()  # kernels of earlier steps are no part of the window
            stack.enter_context(torch.cuda.profiler.profile())
            stack.callback(self._operators.stop)
            if "nvtx" in self.settings.nsys_traces:
                self._operators.start(step)
            self._capture = stack.pop_all()
        return True

    def mark(self, step: int | None) -> None:
        self._operators.mark(step)

    def end(self, steps: range) -> None:
        import torch

        with self._capture:
            torch.cuda.synchronize()
        if steps:
            # nsys is started before the run's folder is known, so that only gets a pointer.
            report = os.environ.get(_REPORT) or "where nsys was told to write"
            self.write(steps, "nsys.txt", lambda path: path.write_text(f"{report}\n"))


def check(settings: Settings) -> list[Finding]:
    if shutil.which("nsys") or _UNDER_NSYS in os.environ:
        return []
    remedy = "install Nsight Systems or load its module, or use profile_with=torch"
    return [Finding("profile", "profile_with has nsys, which is not on PATH", remedy)]


def check_start(settings: Settings) -> list[Finding]:
    """What only a rank can tell."""
    found = []
    if settings.profile_steps is None:
        problem = "profile_with has nsys, but there is no window for it to record"
        found.append(Finding("profile", problem, "give profile_steps, as in 100-110"))
    if check(settings):
        return found
    if fault := os.environ.get(_FAULT):
        found.append(Finding("profile", fault, "check nsys_traces, and that nsys works here"))
    elif _REPORT not in os.environ and _UNDER_NSYS not in os.environ:
        problem = "profile_with has nsys, but no launcher has started the ranks under it"
        remedy = "start them with `reprieve run --profile-with nsys`"
        found.append(Finding("profile", problem, remedy))
    return found
