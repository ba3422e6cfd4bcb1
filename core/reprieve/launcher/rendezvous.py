"""torchrun's own parser, rendezvous, assignment of ranks and environment for workers.

Its agent's loop is not used: there each node restarts by itself, and any signal ends the job. This
is the only module that uses private parts of torch's elastic agent; `tests/test_run.py` compares
the result with torchrun's.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import types
from datetime import timedelta
from typing import Any

import attrs
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server import local_elastic_agent
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing import Std
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

parser = torchrun.get_args_parser
count_workers = torchrun.determine_local_world_size


def streams(text: str, local_rank: int) -> set[int]:
    """The descriptors that a value of --tee or --redirects names for this rank."""
    found = Std.from_str(text)
    chosen = found.get(local_rank, Std.NONE) if isinstance(found, dict) else found
    return {number for number in (1, 2) if chosen & number}


@attrs.frozen(kw_only=True)
class Group:
    store: Any
    node: int
    nodes: int


class Agent:
    def __init__(self, arguments: argparse.Namespace) -> None:
        quiet = {"log_dir": os.devnull, "logs_specs": None, "numa_binding": None}
        config, program, words = torchrun.config_from_args(
            argparse.Namespace(**vars(arguments) | quiet)
        )
        self._config, self._program, self._words = config, program, words
        self.dynamic = config.rdzv_backend != "static"
        self.most_nodes, self.endpoint = config.max_nodes, config.rdzv_endpoint
        told = config.rdzv_configs
        beat_s, beats = told.get("keep_alive_interval", 5), told.get("keep_alive_max_attempt", 3)
        self.patience = float(beat_s) * int(beats)  # for a silent node, as the rendezvous has it
        self._agent: Any = None
        self._host: Any = None

    def _build(self) -> None:
        config = self._config
        # The agent's own store for workers keeps the keys of those that have gone.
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
        fields = {field.name for field in dataclasses.fields(WorkerSpec)}
        spec = WorkerSpec(
            local_world_size=config.nproc_per_node,
            entrypoint=self._program,
            args=tuple(self._words),
            rdzv_handler=registry.get_rendezvous_handler(parameters),
            **{name: value for name, value in vars(config).items() if name in fields},
        )
        self._agent = local_elastic_agent.LocalElasticAgent(spec, config.logs_specs)  # type: ignore[arg-type]
        self._group = self._agent.get_worker_group()

    def meet(self) -> Group:
        """Blocks until the nodes have found each other."""
        if self._agent is None:
            self._build()
        self._agent._rendezvous(self._group)
        group = self._group
        return Group(store=group.store, node=group.group_rank, nodes=group.group_world_size)

    def host_workers(self, *, first: bool) -> int:
        """On node 0: the port of a store that no worker has used."""
        if first and not self.dynamic:
            _, port = parse_rendezvous_endpoint(self._config.rdzv_endpoint, 0)
            if port:
                return int(port)
        address, timeout = self._group.master_addr, timedelta(seconds=300)
        self._host = TCPStore(address, 0, None, True, timeout, wait_for_workers=False)
        return int(self._host.port)

    def plan(self, restarts: int, port: int) -> list[tuple[list[str], dict[str, str]]]:
        """Each local worker's command and variables, which are caught as the agent starts them."""
        asked: dict[str, Any] = {}

        def start_processes(**arguments: Any) -> Any:
            asked.update(arguments)
            return types.SimpleNamespace(pids=dict)

        self._group.master_port = port
        self._agent._remaining_restarts = self._config.max_restarts - restarts
        module: Any = local_elastic_agent
        plain, module.start_processes = module.start_processes, start_processes
        try:
            self._agent._start_workers(self._group)
        finally:
            module.start_processes = plain
        ours = {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        return [
            ([asked["entrypoint"], *asked["args"][local]], asked["envs"][local] | ours)
            for local in sorted(asked["envs"])
        ]

    def nodes_are_waiting(self) -> bool:
        return bool(self._group.spec.rdzv_handler.num_nodes_waiting())

    def close(self) -> None:
        """Nodes that are waiting for a place are told that the job is over."""
        if self._agent is not None:
            self._group.spec.rdzv_handler.shutdown()
