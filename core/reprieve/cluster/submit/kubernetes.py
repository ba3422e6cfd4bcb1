"""Writes a Kubernetes manifest: an Indexed Job with one pod for each node, and a headless Service.

The Service gives the pods the host names by which they find each other.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml

from reprieve.cluster import stop_status
from reprieve.cluster.commands import DEFAULT_PORT
from reprieve.cluster.kubernetes import STAY_STOPPED
from reprieve.cluster.submit.request import Request
from reprieve.settings import DEFAULT_EXIT_CODE

_CONTAINER = "train"
_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def manifest(
    request: Request,
    *,
    image: str,
    volumes: Mapping[str, str],
    resources: Mapping[str, str],
    exit_code: int,
) -> str:
    """Return the manifest as YAML.

    `volumes` maps each path in the container to the PersistentVolumeClaim that is mounted there.
    `resources` are the memory and the CPUs that each pod requests. `exit_code` is the status with
    which the pods are to stop, and must be one that a failure policy can ignore.
    """
    nodes = int(request.nodes or 1)
    container = {
        "name": _CONTAINER,
        "image": image,
        "command": [_literal(word) for word in _command(request)],
        "env": _variables(request, nodes, exit_code, first_volume=next(iter(volumes), None)),
        "volumeMounts": _volume_mounts(volumes),
        "resources": _resources(request, resources),
    }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": request.lead,
        "subdomain": request.name,
        # The variables of a Service whose name starts with "reprieve" would be read as settings.
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": _volumes(volumes),
    }
    job = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        # One rank's failure takes every pod with it, and each of those pods is counted.
        "backoffLimit": request.retries * nodes,
        # A replacement has to wait until the pod that it replaces has saved.
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": _failure_policy(exit_code),
        "template": {"spec": pod},
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"batch.kubernetes.io/job-name": request.name},
    }
    documents = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": request.name}, "spec": spec}
        for version, kind, spec in (("v1", "Service", service), ("batch/v1", "Job", job))
    ]
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 30)


def _failure_policy(exit_code: int) -> dict[str, Any]:
    """Return the rules by which a stop uses up no retry. The first rule that matches wins."""
    disrupted = {"type": "DisruptionTarget", "status": "True"}
    return {
        "rules": [
            _rule_for_statuses("FailJob", STAY_STOPPED),
            {"action": "Ignore", "onPodConditions": [disrupted]},
            # The other pods stop together with an evicted pod, but are not marked as disrupted.
            _rule_for_statuses("Ignore", DEFAULT_EXIT_CODE, exit_code),
        ]
    }


def _rule_for_statuses(action: str, *statuses: int) -> dict[str, Any]:
    # Kubernetes refuses values that are repeated or out of order.
    condition = {"containerName": _CONTAINER, "operator": "In", "values": sorted(set(statuses))}
    return {"action": action, "onExitCodes": condition}


def _command(request: Request) -> list[str]:
    command = request.under_reprieve_run() or list(request.command)
    if not request.setup:
        return command
    # Without exec, the shell would stay the first process, and would not pass SIGTERM on.
    script = "\n".join([*request.setup_lines(), 'exec "$@"'])
    return ["bash", "-c", script, "bash", *command]


def _variables(
    request: Request, nodes: int, exit_code: int, *, first_volume: str | None
) -> list[dict[str, Any]]:
    """Return the container's environment."""
    values: dict[str, object] = {"REPRIEVE_GRACE": request.lead, **request.variables}
    # The variable overrides an `exit_code` in the script, of which the failure policy cannot know.
    values[stop_status.SETTING_VARIABLE] = values[stop_status.VARIABLE] = exit_code
    if request.limit is not None:
        values["REPRIEVE_TIME_LIMIT"] = f"{request.limit:.0f}"

    first_pod = f"{request.name}-0.{request.name}"
    if request.under_reprieve_run():
        index_variable = "PET_NODE_RANK"
        values |= {
            "PET_NNODES": nodes,
            "PET_NPROC_PER_NODE": request.gpus or 1,
            "PET_MASTER_ADDR": first_pod,
            "PET_MASTER_PORT": DEFAULT_PORT,
        }
        if first_volume:
            values["PET_LOG_DIR"] = _literal(f"{first_volume.rstrip('/')}/reprieve-logs")
    else:
        index_variable = "RANK"
        values |= {
            "WORLD_SIZE": nodes,
            "LOCAL_RANK": 0,
            "MASTER_ADDR": first_pod,
            "MASTER_PORT": DEFAULT_PORT,
        }

    variables: list[dict[str, Any]] = [
        {"name": name, "value": str(value)} for name, value in values.items()
    ]
    index = {"fieldRef": {"fieldPath": _INDEX_FIELD}}
    variables.append({"name": index_variable, "valueFrom": index})
    if "REPRIEVE_WANDB" in values:
        # The Secret is optional, so that a pod without it starts, and says that it has no key.
        secret = {"secretKeyRef": {"name": "wandb", "key": "api-key", "optional": True}}
        variables.append({"name": "WANDB_API_KEY", "valueFrom": secret})
    return variables


def _volume_mounts(volumes: Mapping[str, str]) -> list[dict[str, Any]]:
    mounts = [{"name": f"volume-{index}", "mountPath": path} for index, path in enumerate(volumes)]
    return [*mounts, {"name": "shm", "mountPath": "/dev/shm"}]


def _volumes(volumes: Mapping[str, str]) -> list[dict[str, Any]]:
    claims = [
        {"name": f"volume-{index}", "persistentVolumeClaim": {"claimName": claim}}
        for index, claim in enumerate(volumes.values())
    ]
    # A container's default of 64 MB in /dev/shm is too little for loader workers and NCCL.
    return [*claims, {"name": "shm", "emptyDir": {"medium": "Memory"}}]


def _resources(request: Request, requested: Mapping[str, str]) -> dict[str, Any]:
    resources: dict[str, Any] = {}
    if requested:
        resources["requests"] = dict(requested)
    if request.gpus:
        resources["limits"] = {"nvidia.com/gpu": int(request.gpus)}
    return resources


def _literal(text: str) -> str:
    """Escape a word of a command or a variable's value. Kubernetes expands $(NAME) in both."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Quotes every string that is not plainly a word.

    Kubernetes parses YAML in Go, which reads more strings as numbers and booleans than PyYAML does,
    such as 1e-3, 0o7, y and n.
    """

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_word = len(text) > 1 and text[0].isalpha() and text.isascii() and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
