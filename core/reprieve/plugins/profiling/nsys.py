"""Profiles the window with Nsight Systems.

In the launcher, the plugin starts each profiled rank under `nsys profile`, which records nothing
yet. In the rank, the plugin opens the capture range for the steps of the window.
"""

from __future__ import annotations

import contextlib
import functools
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
from reprieve.plugins.profiling.tool import Tool, is_profiled
from reprieve.settings import Settings
from reprieve.util.log import log

# The launcher gives every rank the path of its report, which is empty if it is not under nsys.
_REPORT_VARIABLE = "_REPRIEVE_NSYS_REPORT"
# If nsys does not work, the launcher tells the profiled ranks why.
_PROBLEM_VARIABLE = "_REPRIEVE_NSYS_FAULT"
# nsys itself sets this variable, also where the user has started it.
_SESSION_VARIABLE = "NSYS_PROFILING_SESSION_ID"
_PROBE_TIMEOUT_S = 60


class Plugin(Tool):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # A report would otherwise hold the whole environment, with any keys that are in it.
        self._discards_environment = True

    @hookimpl
    def reprieve_prepare_worker(
        self, job: Job, command: list[str], environ: dict[str, str], logs: Path
    ) -> None:
        environ[_REPORT_VARIABLE] = ""
        if not is_profiled(self._settings, job.rank):
            return
        if self._problem:
            environ[_PROBLEM_VARIABLE] = self._problem
            return
        report = _unused_report_path(logs, job)
        command[:0] = self._nsys_command(report)
        environ[_REPORT_VARIABLE] = str(report)

    def _nsys_command(self, report: Path) -> list[str]:
        command = ["nsys", "profile", f"--trace={','.join(self._settings.nsys_traces)}"]
        command += ["--capture-range=cudaProfilerApi", "--capture-range-end=stop"]
        # Training goes on after the window.
        command += ["--kill=none", "--wait=primary"]
        # Sampling needs rights that clusters seldom give.
        command += ["--sample=none", "--cpuctxsw=none"]
        if self._discards_environment:
            command.append("--discard-environment=true")
        # In this path, nsys expands patterns that start with a percent sign.
        command.append(f"--output={str(report).replace('%', '%%')}")
        return command

    @functools.cached_property
    def _problem(self) -> str | None:
        """Why nsys cannot be used, if so. It is probed first, as its failure would end the rank."""
        if findings := check(self._settings):
            problem: str | None = findings[0].problem
        else:
            try:
                problem = self._probe_with_fallback()
            except (OSError, subprocess.TimeoutExpired) as error:
                problem = f"nsys cannot be run ({describe(error)})"
        if problem:
            log.warning("%s; the ranks run without it", problem)
        return problem

    def _probe_with_fallback(self) -> str | None:
        """Probe nsys, and if that fails, probe it again without the option that old ones lack."""
        if self._probe() is None:
            return None
        self._discards_environment = False
        problem = self._probe()
        if problem is None:
            log.warning(
                "this nsys has no --discard-environment, so its reports hold the job's variables "
                "and any secrets in them; do not share them, or use a newer nsys"
            )
        return problem

    def _probe(self) -> str | None:
        """Run `true` under nsys. Return None if that works, and otherwise what went wrong."""
        # The output goes to a file. nsys leaves an agent behind, which would hold a pipe open.
        with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+") as output:
            status = subprocess.call(
                [*self._nsys_command(Path(folder, "probe")), "true"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=_PROBE_TIMEOUT_S,
            )
            output.seek(0)
            message = " ".join(output.read(300).split())
        return f"nsys fails with status {status} ({message})" if status else None

    def start(self, step: int) -> bool:
        import torch

        from reprieve.plugins.profiling import recording

        if not (os.environ.get(_REPORT_VARIABLE) or _SESSION_VARIABLE in os.environ):
            return False  # The checks at the guard's start have told the user why.
        if not torch.cuda.is_available():
            log.warning("nsys records nothing, as there is no GPU; use profile_with=torch")
            return False
        shapes = "shapes" in self._settings.profile_with
        self._nvtx = recording.Recording(torch.autograd.profiler.emit_nvtx(record_shapes=shapes))
        with contextlib.ExitStack() as stack:
            torch.cuda.synchronize()  # The kernels of earlier steps are no part of the window.
            stack.enter_context(torch.cuda.profiler.profile())
            stack.callback(self._nvtx.stop)
            if "nvtx" in self._settings.nsys_traces:
                self._nvtx.start(step)
            self._capture_range = stack.pop_all()
        return True

    def mark_step(self, step: int | None) -> None:
        self._nvtx.mark_step(step)

    def stop(self, steps: range) -> None:
        import torch

        with self._capture_range:  # The range closes once the window's kernels have run.
            torch.cuda.synchronize()
        if steps:
            # nsys is started before the run folder is known, so the folder gets only the path.
            report = os.environ.get(_REPORT_VARIABLE) or "where nsys was told to write"
            self.write(steps, "nsys.txt", lambda path: path.write_text(f"{report}\n"))


def _unused_report_path(logs: Path, job: Job) -> Path:
    """Return a path, without a suffix, that no earlier start of this rank has written to."""
    stem = f"job-{job.job_id or os.getpid()}_{socket.gethostname()}_rank-{job.rank}"
    stem = re.sub(r"[^\w-]", "-", stem)  # nsys would take what follows a dot for a suffix.
    logs.mkdir(parents=True, exist_ok=True)
    name, number = stem, 1
    while any(logs.glob(f"{name}.*")):
        number += 1
        name = f"{stem}_{number}"
    return logs / name


def check(settings: Settings) -> list[Finding]:
    if shutil.which("nsys") or _SESSION_VARIABLE in os.environ:
        return []
    remedy = "install Nsight Systems or load its module, or use profile_with=torch"
    return [Finding("profile", "profile_with has nsys, which is not on PATH", remedy)]


def check_start(settings: Settings) -> list[Finding]:
    """Check what only a rank can know: that it has a window, and was started under nsys."""
    findings = []
    if settings.profile_steps is None:
        problem = "profile_with has nsys, but there is no window for it to record"
        findings.append(Finding("profile", problem, "give profile_steps, as in 100-110"))
    if check(settings):
        return findings  # A missing nsys has been reported already, and explains the rest.
    if problem := os.environ.get(_PROBLEM_VARIABLE, ""):
        findings.append(Finding("profile", problem, "check nsys_traces, and that nsys works here"))
    elif _REPORT_VARIABLE not in os.environ and _SESSION_VARIABLE not in os.environ:
        problem = "profile_with has nsys, but no launcher has started the ranks under it"
        remedy = "start them with `reprieve run --profile-with nsys`"
        findings.append(Finding("profile", problem, remedy))
    return findings
