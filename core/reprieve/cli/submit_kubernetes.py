"""Checks the command line of `reprieve submit` against what Kubernetes allows."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

import click

from reprieve.cli.common import explained, line, note
from reprieve.cluster import sbatch
from reprieve.cluster.kubernetes import can_be_ignored
from reprieve.cluster.submit import kubernetes
from reprieve.cluster.submit.request import Request, exit_code_in
from reprieve.settings import DEFAULT_EXIT_CODE


def checked_manifest(
    request: Request,
    passed: Sequence[sbatch.Option],
    image: str | None,
    volumes: Mapping[str, str],
    *,
    jobset: bool,
) -> str:
    resources = _pod_resources(passed)
    has_several_ranks = request.launcher or request.gpus not in (None, "1")
    if has_several_ranks and not request.under_reprieve_run():
        raise click.UsageError(
            "a pod's ranks need `reprieve run`, which passes on their exit status; start the "
            "command with python or torchrun, and put what comes before in --setup"
        )
    if not image or len(image.split()) != 1:
        raise click.UsageError("give the container's image, as in --image example.com/train:1")
    for flag, value in (("--nodes", request.nodes), ("--gpus-per-node", request.gpus)):
        if value is not None and not re.fullmatch(r"[1-9]\d{0,4}", value, re.ASCII):
            raise click.BadParameter(f"{value!r}: give a number from 1 to 99999", param_hint=flag)
    longest = kubernetes.longest_name(jobset=jobset)
    if len(request.name) > longest or not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", request.name):
        raise click.BadParameter(
            f"{request.name!r}: use up to {longest} small letters, digits and dashes, and a letter "
            "first",
            param_hint="--job-name",
        )
    exit_code = _pod_exit_code(request)
    if not volumes:
        note("there is no --volume, so the run's folder has to be in an object store")
    return kubernetes.manifest(
        request,
        image=image.strip(),
        volumes=volumes,
        resources=resources,
        exit_code=exit_code,
        jobset=jobset,
    )


def _pod_resources(passed: Sequence[sbatch.Option]) -> dict[str, str]:
    """Turn sbatch's --mem and --cpus-per-task into a pod's requests, and refuse other options."""
    resources = {}
    for name, value in passed:
        if name not in ("mem", "cpus-per-task"):
            raise click.UsageError(line(f"--{name} is not an option for Kubernetes"))
        match = re.fullmatch(r"([1-9]\d{0,8})([KMGT]?)B?", (value or "").strip().upper())
        if match is None or (name == "cpus-per-task" and match[2]):
            raise click.UsageError(f"give --{name} as sbatch takes it, such as --mem 32G -c 8")
        amount, unit = match.groups()
        if name == "mem":
            # sbatch's units are binary, and its default is the mebibyte.
            resources["memory"] = f"{amount}{unit or 'M'}i"
        else:
            resources["cpu"] = amount
    return resources


def _pod_exit_code(request: Request) -> int:
    """Return the status with which the pods are to stop, and which the Job is to ignore."""
    with explained():
        # In a pod, the command has the last word, and before that the set-up code.
        exit_code = request.exit_code_in_command()
        if exit_code is None:
            exit_code = request.exit_code_in_setup()
        if exit_code is None:
            exit_code = exit_code_in(os.environ)
    if exit_code is None:
        return DEFAULT_EXIT_CODE
    if not can_be_ignored(exit_code):
        note(
            f"warning: with REPRIEVE_EXIT_CODE={exit_code} a Job could not tell a stop from "
            f"another ending, so the manifest uses {DEFAULT_EXIT_CODE}; leave that variable unset"
        )
        return DEFAULT_EXIT_CODE
    return exit_code
