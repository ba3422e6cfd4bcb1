"""What the launcher takes from torchrun: its parser, its rendezvous and its assignment of ranks.

The loop of torchrun's agent is not used, because there each node restarts by itself and any signal
ends the job. This is the launcher's only module that imports torch, and its only private call is
the agent's `_rendezvous`. The workers' variables are written out here, and
`tests/launcher/test_run.py` compares them with those that torchrun sets.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import string
import tempfile
import uuid
from datetime import timedelta
from typing import Any

import attrs
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import Std
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters, registry
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.elastic.timer.file_based_local_timer import FileTimerServer

torchrun_parser = torchrun.get_args_parser
count_workers = torchrun.determine_local_world_size

_STORE_TIMEOUT = timedelta(seconds=300)


def named_streams(text: str, local_rank: int) -> set[int]:
    """Return the file descriptors that a value of --tee or --redirects names for this rank."""
    parsed = Std.from_str(text)
    mask = parsed.get(local_rank, Std.NONE) if isinstance(parsed, dict) else parsed
    return {descriptor for descriptor in (1, 2) if mask & descriptor}


@attrs.frozen(kw_only=True)
class Membership:
    """The result of a rendezvous: this node's number, how many nodes there are, and their store."""

    store: Store
    node: int
    nodes: int


@attrs.frozen(kw_only=True)
class WorkerPlan:
    """How torchrun would start one worker. `variables` are added to the launcher's environment."""

    rank: int
    local_rank: int
    world_size: int
    command: list[str]
    variables: dict[str, str]


class Rendezvous:
    """Raises ValueError, AssertionError or RuntimeError if `arguments` cannot be used."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        # The launcher keeps the logs itself, and ignores the other two.
        overrides = {"log_dir": os.devnull, "logs_specs": None, "numa_binding": None}
        config, program, program_arguments = torchrun.config_from_args(
            argparse.Namespace(**vars(arguments) | overrides)
        )
        self._config, self._program, self._program_arguments = config, program, program_arguments
        self.is_elastic = config.rdzv_backend != "static"
        self.max_nodes, self.endpoint = config.max_nodes, config.rdzv_endpoint
        # A silent node gets as long from the launchers as it gets from the rendezvous.
        interval = float(config.rdzv_configs.get("keep_alive_interval", 5))
        self.node_timeout = interval * int(config.rdzv_configs.get("keep_alive_max_attempt", 3))
        # Older versions of torchrun have no --virtual-local-rank.
        is_virtual = getattr(config, "virtual_local_rank", False)
        self._own_gpus = _one_gpu_each(config.nproc_per_node) if is_virtual else None
        self._workers_store: TCPStore | None = None

    @functools.cached_property
    def _agent(self) -> LocalElasticAgent:
        """torchrun's agent. Making it may block on the network, so `meet` is the first to do so."""
        config = self._config
        # The store that the agent would share with workers keeps the keys of earlier workers.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        parameters = RendezvousParameters(
            backend=config.rdzv_backend,
            endpoint=config.rdzv_endpoint,
            run_id=config.run_id,
            min_nodes=config.min_nodes,
            max_nodes=config.max_nodes,
            local_addr=config.local_addr,
            **config.rdzv_configs,
        )
        spec_fields = {field.name for field in dataclasses.fields(WorkerSpec)}
        spec = WorkerSpec(
            local_world_size=config.nproc_per_node,
            entrypoint=self._program,
            args=tuple(self._program_arguments),
            rdzv_handler=registry.get_rendezvous_handler(parameters),
            **{name: value for name, value in vars(config).items() if name in spec_fields},
        )
        return LocalElasticAgent(spec, config.logs_specs)  # type: ignore[arg-type]

    @property
    def _group(self) -> Any:
        return self._agent.get_worker_group()

    def meet(self) -> Membership:
        """Block until the nodes have found each other."""
        group = self._group
        self._agent._rendezvous(group)
        return Membership(store=group.store, node=group.group_rank, nodes=group.group_world_size)

    def host_workers_store(self, *, is_first_round: bool) -> int:
        """On node 0, provide a store that no worker has used yet, and return its port."""
        if is_first_round and not self.is_elastic:
            # The first workers get the MASTER_PORT that the user chose, where the rendezvous is.
            _, port = parse_rendezvous_endpoint(self._config.rdzv_endpoint, 0)
            if port:
                return int(port)
        self._workers_store = TCPStore(
            self._group.master_addr,
            port=0,
            is_master=True,
            timeout=_STORE_TIMEOUT,
            wait_for_workers=False,
        )
        return int(self._workers_store.port)

    def plan_workers(self, *, restarts: int, port: int) -> list[WorkerPlan]:
        """Return the plan for each of this node's workers, in the order of their local ranks."""
        group = self._group
        shared = {
            "GROUP_RANK": group.group_rank,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "LOCAL_WORLD_SIZE": group.spec.local_world_size,
            "ROLE_NAME": group.spec.role,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": port,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": group.spec.max_restarts,
            "TORCHELASTIC_RUN_ID": group.spec.rdzv_handler.get_run_id(),
            # Rank 0 must not host the store, since node 0's launcher does.
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        }
        if self._timer_file is not None:
            shared["TORCHELASTIC_TIMER_FILE"] = self._timer_file
        workers = sorted(group.workers, key=lambda worker: worker.local_rank)
        return [self._plan_worker(worker, shared) for worker in workers]

    def _plan_worker(self, worker: Any, shared: dict[str, Any]) -> WorkerPlan:
        variables = shared | {
            "RANK": worker.global_rank,
            "LOCAL_RANK": worker.local_rank,
            "WORLD_SIZE": worker.world_size,
            "ROLE_RANK": worker.role_rank,
            "ROLE_WORLD_SIZE": worker.role_world_size,
        }
        if self._own_gpus is not None:
            variables["LOCAL_RANK"] = 0
            variables["CUDA_VISIBLE_DEVICES"] = self._own_gpus[worker.local_rank]
        arguments = [
            string.Template(argument).safe_substitute(local_rank=worker.local_rank)
            for argument in self._program_arguments
        ]
        return WorkerPlan(
            rank=worker.global_rank,
            local_rank=worker.local_rank,
            world_size=worker.world_size,
            command=[str(self._program), *arguments],
            variables={name: str(value) for name, value in variables.items()},
        )

    @functools.cached_property
    def _timer_file(self) -> str | None:
        """The pipe of the server for torch's `timer.expires`, which is started if it is wanted."""
        if os.getenv("TORCHELASTIC_ENABLE_FILE_TIMER") != "1":
            return None
        default = os.path.join(tempfile.gettempdir(), f"watchdog_timer_{uuid.uuid4()}")
        path = os.getenv("TORCHELASTIC_TIMER_FILE", default)
        FileTimerServer(path, self._config.run_id, max_interval=0.1, daemon=True).start()
        return path

    def nodes_are_waiting(self) -> bool:
        """Ask whether other nodes want to join. This may block, and no answer counts as no."""
        try:
            return bool(self._group.spec.rdzv_handler.num_nodes_waiting())
        except (RendezvousError, RuntimeError, OSError):
            return False

    def close(self) -> None:
        """Tell the nodes that are waiting for a place that the job is over."""
        self._group.spec.rdzv_handler.shutdown()


def _one_gpu_each(workers: int) -> list[str]:
    """Return the one GPU that each local rank is to see under --virtual-local-rank."""
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(local_rank) for local_rank in range(workers)]
    gpus = [gpu.strip() for gpu in visible.split(",")]
    if len(gpus) < workers:
        raise ValueError(
            f"--virtual-local-rank needs a GPU for each of {workers} workers, and "
            f"CUDA_VISIBLE_DEVICES={visible} has {len(gpus)}; lower --nproc-per-node"
        )
    return gpus
