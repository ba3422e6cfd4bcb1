"""An Indexed Job with one pod for each node, and the Service by which they find each other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml

from reprieve.cluster.kubernetes import STAY_STOPPED
from reprieve.cluster.submit.request import Request, setting_up

_CONTAINER, _PORT, _PREEMPTED = "train", 29500, 75
_WANDB_SECRET = {"name": "wandb", "key": "api-key"}


def manifest(
    request: Request, image: str, volumes: Mapping[str, str], requests: Mapping[str, str]
) -> str:
    """`volumes` maps each path in the container to the claim that is mounted there."""
    name, nodes = request.name, int(request.nodes or 1)
    mounts = [{"name": f"volume-{i}", "mountPath": path} for i, path in enumerate(volumes)]
    claims = [
        {"name": f"volume-{i}", "persistentVolumeClaim": {"claimName": claim}}
        for i, claim in enumerate(volumes.values())
    ]
    container: dict[str, Any] = {
        "name": _CONTAINER,
        "image": image,
        # Kubernetes expands $(NAME) in a command, and reads $$ as $.
        "command": [word.replace("$", "$$") for word in _command(request)],
        "env": _variables(request, nodes, next(iter(volumes), None)),
        "volumeMounts": [*mounts, {"name": "shm", "mountPath": "/dev/shm"}],
    }
    limits = {"nvidia.com/gpu": int(request.gpus)} if request.gpus else {}
    resources = {"requests": dict(requests), "limits": limits}
    container["resources"] = {kind: amounts for kind, amounts in resources.items() if amounts}
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": request.lead,
        "subdomain": name,
        # A Service whose name starts with "reprieve" would be read as settings.
        "enableServiceLinks": False,
        "containers": [container],
        # A container's own 64 MB are too little for loader workers and NCCL.
        "volumes": [*claims, {"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    job = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        # One rank's failure takes every pod with it, and each of those is counted.
        "backoffLimit": request.retries * nodes,
        "podReplacementPolicy": "Failed",
        "podFailurePolicy": {
            "rules": [
                _on_exit("FailJob", STAY_STOPPED),
                {"action": "Ignore", "onPodConditions": [_DISRUPTED]},
                # The evicted pod's peers stop with it, and are not marked as disrupted.
                _on_exit("Ignore", _PREEMPTED),
            ]
        },
        "template": {"spec": pod},
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"batch.kubernetes.io/job-name": name},
    }
    documents = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for version, kind, spec in (("v1", "Service", service), ("batch/v1", "Job", job))
    ]
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 30)


_DISRUPTED = {"type": "DisruptionTarget", "status": "True"}


class _Dumper(yaml.SafeDumper):
    """Go reads more words as numbers and switches than PyYAML does: 1e-3, 0o7, y and n."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = len(text) > 1 and text[0].isalpha() and text.isascii() and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _on_exit(action: str, code: int) -> dict[str, Any]:
    codes = {"containerName": _CONTAINER, "operator": "In", "values": [code]}
    return {"action": action, "onExitCodes": codes}


def _command(request: Request) -> list[str]:
    command = request.supervised() or list(request.command)
    if not request.setup:
        return command
    # Without exec, the shell would be the first process, and would keep SIGTERM to itself.
    return ["bash", "-c", "\n".join([*setting_up(request), 'exec "$@"']), "bash", *command]


def _variables(request: Request, nodes: int, volume: str | None) -> list[dict[str, Any]]:
    values: dict[str, object] = {"REPRIEVE_GRACE": request.lead, **request.variables}
    if request.limit is not None:
        values["REPRIEVE_TIME_LIMIT"] = f"{request.limit:.0f}"
    first = f"{request.name}-0.{request.name}"
    rank = "RANK"
    if request.supervised():
        values |= {"PET_NNODES": nodes, "PET_NPROC_PER_NODE": request.gpus or 1}
        values |= {"PET_MASTER_ADDR": first, "PET_MASTER_PORT": _PORT}
        if volume:
            values["PET_LOG_DIR"] = f"{volume.rstrip('/')}/reprieve-logs".replace("$", "$$")
        rank = "PET_NODE_RANK"
    else:
        values |= {"WORLD_SIZE": nodes, "LOCAL_RANK": 0, "MASTER_ADDR": first, "MASTER_PORT": _PORT}
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    sources: dict[str, Any] = {rank: {"fieldRef": {"fieldPath": index}}}
    if "REPRIEVE_WANDB" in values:
        # Optional, so that a pod without the Secret starts, and says that it has no key.
        sources["WANDB_API_KEY"] = {"secretKeyRef": {**_WANDB_SECRET, "optional": True}}
    return [
        *({"name": name, "value": str(value)} for name, value in values.items()),
        *({"name": name, "valueFrom": source} for name, source in sources.items()),
    ]
