"""The command line: torchrun's, a few flags more, and what the scheduler knows."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from reprieve.cluster.worker_status import Phase
from reprieve.errors import SettingError
from reprieve.job import Job
from reprieve.launcher import rendezvous
from reprieve.launcher.hang_detection import DEFAULT_S, FLAGS
from reprieve.plugins import registry
from reprieve.util import units
from reprieve.util.log import log

# Not given, unless by flag or variable.
_OPEN = ("nnodes", "node_rank", "master_addr", "master_port")
_IGNORED = ("logs_specs", "numa_binding", "duplicate_stdout_filters", "duplicate_stderr_filters")


def _type(read: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return read(text)
        except (ValueError, OverflowError) as error:
            raise argparse.ArgumentTypeError(f"{text[:60]!r}: {error}") from None

    return convert


def _limit(text: str) -> float:
    return float("inf") if units.is_off(text) else units.seconds(text)


def _share(text: str) -> float:
    number = units.tidy(text).removesuffix("%")
    if units.is_off(text) or number.strip() == "0":
        return 0.0
    if number == units.tidy(text) or not 0 < float(number) <= 100:
        raise ValueError("give a percentage, such as 0.5%, or off")
    return float(number) / 100


def _refuse(message: str) -> NoReturn:
    raise SettingError(message)


def _parser() -> argparse.ArgumentParser:
    parser = rendezvous.parser()
    parser.prog, parser.usage = "reprieve run", "reprieve run [OPTIONS] SCRIPT [ARGUMENTS...]"
    parser.description = (
        "Start a script's ranks as torchrun does. Pass notices on to them, and start them again "
        "after a crash or a hang. Example: reprieve run --nproc-per-node 8 train.py"
    )
    parser.error = _refuse  # type: ignore[method-assign]
    defaults: dict[str, Any] = {"max_restarts": 3, "rdzv_backend": None} | dict.fromkeys(_OPEN)
    parser.set_defaults(
        **{k: v for k, v in defaults.items() if f"PET_{k.upper()}" not in os.environ}
    )
    ignored = ", ".join(f"--{name}".replace("_", "-") for name in _IGNORED)
    group = parser.add_argument_group(
        "beyond torchrun",
        "--max-restarts is 3 unless given, and on one node --master-port is any free port. "
        f"These are ignored: {ignored}.",
    )

    def add(name: str, read: Callable[[str], Any], metavar: str, about: str, **more: Any) -> None:
        if variable := os.environ.get(f"PET_{name.upper().replace('-', '_')}"):
            more["default"] = [variable] if "action" in more else variable
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        group.add_argument(*spellings, type=_type(read), metavar=metavar, help=about, **more)

    for phase, flag in FLAGS.items():
        about = f"One {phase.name.lower()} that takes longer is a hang. Or off."
        add(flag, _limit, "DURATION", f"{about} [default: {DEFAULT_S[phase]:g}s, then learned]")
    about = "Be saved and gone this long after the launcher began. [default: none]"
    add("time-limit", _limit, "DURATION", about, default=float("inf"))
    about = "How often the whole job is requeued once the restarts are used up. [default: 2]"
    add("retries", lambda text: units.whole(text, 0), "N", about, default=2)
    about = "The share of time for snapshots in memory, until a failure; or off. [default: 0.2%%]"
    add("snapshot-share", _share, "PERCENT", about, default=0.002)
    about = "Run this in a sh of its own, once on each node before the workers. Repeatable."
    add("setup", str, "COMMAND", about, action="append")
    about = "Import everything anew in each restart, and keep no process ready for that."
    group.add_argument("--no-standby", action="store_true", help=about)
    group = parser.add_argument_group("plugins")
    for name, (metavar, about) in registry.FLAGS.items():
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        form: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        group.add_argument(*spellings, help=about, **form)
    return parser


def parse(words: Sequence[str], job: Job) -> argparse.Namespace:
    """`job` is this launcher's own place, as its scheduler sees it."""
    arguments = _parse(list(words))
    for name in _IGNORED:
        if getattr(arguments, name, None):
            log.warning("--%s is ignored", name.replace("_", "-"))
    script = arguments.training_script
    if arguments.no_python and not shutil.which(script):
        _refuse(f"{script} is not a program that can be run")
    if not (arguments.no_python or arguments.module or os.path.exists(script)):
        hint = "give the script itself" if "python" in script else "for a module, add -m"
        _refuse(f"{script} does not exist; {hint}")
    arguments.run_path = False  # a script is run in that way in any case
    arguments.setup = arguments.setup or []
    arguments.timeouts = {
        phase: getattr(arguments, flag.replace("-", "_")) for phase, flag in FLAGS.items()
    } | {Phase.OUTSIDE: float("inf")}
    try:
        names = getattr(arguments, "signals_to_handle", "").replace(",", " ").split()
        arguments.signals = {*map(units.one_signal, names)} - {signal.SIGKILL, signal.SIGSTOP}
        arguments.nproc_per_node = str(
            units.whole(rendezvous.count_workers(arguments.nproc_per_node), 1)
        )
        _place(arguments, job)
    except ValueError as error:
        raise SettingError(str(error)) from None
    return arguments


def _parse(words: list[str]) -> argparse.Namespace:
    """argparse would find fault with the script's own flags, if they begin as two of ours do."""
    parser = _parser()
    for end, word in enumerate(words, 1):
        if not word.startswith("-"):
            try:
                arguments = parser.parse_args(words[:end])
            except SettingError:
                continue
            arguments.training_script_args = words[end:]
            return arguments
    return parser.parse_args(words)


def _place(arguments: argparse.Namespace, job: Job) -> None:
    """Settle the number of nodes and where they meet."""
    if arguments.standalone:
        vars(arguments).update(dict.fromkeys([*_OPEN, "rdzv_backend"]), rdzv_endpoint="")
    elif job.world_size > 1 and not (arguments.rdzv_endpoint or arguments.master_addr):
        if job.local_rank:
            raise ValueError("there is another launcher on this node; use --ntasks-per-node=1")
        arguments.nnodes = arguments.nnodes or str(job.world_size)
        if arguments.nnodes not in ("1", "1:1"):
            arguments.rdzv_endpoint = f"{job.address}:{arguments.master_port or job.port}"
            arguments.node_rank = job.rank if arguments.node_rank is None else arguments.node_rank
            arguments.rdzv_conf = ",".join(
                filter(None, [f"is_host={job.rank == 0}", arguments.rdzv_conf])
            )
    least, _, most = (arguments.nnodes or "1").strip().partition(":")
    try:
        low = units.whole(least, 1)
        high = units.whole(most or least, low)
    except ValueError as error:
        raise ValueError(f"--nnodes={arguments.nnodes}: {error}, or MIN:MAX") from None
    arguments.nnodes = f"{low}:{high}"
    arguments.rdzv_backend = arguments.rdzv_backend or ("static" if low == high else "c10d")
    if arguments.rdzv_backend == "static":
        arguments.node_rank = arguments.node_rank or 0
        if not 0 <= arguments.node_rank < high:
            raise ValueError(f"--node-rank={arguments.node_rank} is not among --nnodes={high}")
    else:
        arguments.node_rank = 0
    arguments.master_addr = arguments.master_addr or "127.0.0.1"
    if arguments.master_port is None:
        arguments.master_port = 0 if high == 1 else 29500
    if arguments.rdzv_id == "none" and high == 1:
        arguments.rdzv_id = str(uuid.uuid4())
