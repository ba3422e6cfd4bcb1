"""A run's settings: one frozen class, checked when it is built."""

from __future__ import annotations

import difflib
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import attrs

from reprieve import plugin_settings
from reprieve.errors import SettingError
from reprieve.util import linux, units
from reprieve.util.location import SecretInUrl, location

_PREFIX = "REPRIEVE_"
_WRITERS = ("safetensors", "dcp")
_CLOUDS = ("auto", "aws", "gcp", "azure")
# Every trial of a sweep inherits the same environment, and would share these.
_CODE_ONLY = ("directory", "plugins")
# A process cannot catch these, cannot go on after them, or gets them in ordinary work.
_NOT_NOTICES = ("KILL", "STOP", "SEGV", "BUS", "FPE", "ILL", "ABRT", "CHLD", "VTALRM")


@attrs.frozen
class Simulation:
    """Raise `signal` when `step` completes, on `rank` or on every rank."""

    signal: signal.Signals
    step: int
    rank: int | None = None

    def __str__(self) -> str:
        return f"{self.signal.name}@{self.step}" + ("" if self.rank is None else f":{self.rank}")


def _items(value: Any, separators: str) -> list[Any]:
    if units.is_off(value):
        return []
    if isinstance(value, str):
        return [item for item in re.split(separators, units.tidy(value)) if item.strip()]
    return list(value) if isinstance(value, Iterable) else [value]


def _signals(value: Any) -> tuple[signal.Signals, ...]:
    if not linux.HAS_SIGNALS:
        return ()
    found = tuple(dict.fromkeys(units.one_signal(item) for item in _items(value, r"[\s,;]+")))
    for number in found:
        if number.name.removeprefix("SIG") in _NOT_NOTICES:
            raise ValueError(f"{number.name} cannot serve as a notice; use TERM, USR1 or USR2")
    return found


def _simulations(value: Any) -> tuple[Simulation, ...]:
    found = []
    for item in _items(value, r"[,;]"):
        match = re.fullmatch(r"(\w+)@(\d+)(?::(\d+))?", str(item).replace(" ", ""))
        if not match or int(match[2]) < 1:
            raise ValueError("write SIGNAL@STEP or SIGNAL@STEP:RANK, with steps counted from 1")
        rank = None if match[3] is None else int(match[3])
        found.append(Simulation(units.one_signal(match[1]), int(match[2]), rank))
    return tuple(found)


def _interval(value: Any) -> int | timedelta | Literal["auto"] | None:
    if units.is_off(value):
        return None
    text = units.tidy(value).lower() if isinstance(value, str) else ""
    if text == "auto":
        return "auto"
    if isinstance(value, timedelta) or re.fullmatch(r"[\d.].*[:-].*|[\d.].*[a-z]", text):
        if not re.search(r"steps?$", text):
            return timedelta(seconds=units.seconds(value))
        value = text.rstrip("s").removesuffix("step")
    try:
        return units.whole(value, 1)
    except ValueError:
        raise ValueError(
            "give a number of steps (500), a duration with a unit ('10m'), 'auto', "
            "or None for never"
        ) from None


def _limit(value: Any) -> float | None:
    return None if units.is_off(value) else units.seconds(value)


def _cloud(value: Any) -> str | None:
    name = units.tidy(str(value)).lower()
    if name not in _CLOUDS and not units.is_off(value):
        raise ValueError(f"choose from {', '.join(_CLOUDS)}, or None")
    return name if name in _CLOUDS else None


def _url(value: Any) -> str | None:
    if units.is_off(value):
        return None
    text = units.tidy(str(value))
    if "@" in text or "?" in text:
        raise SecretInUrl("it can have no password and no query")
    match = re.fullmatch(r"(?i:http://)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?/?", text, re.ASCII)
    if match is None:
        raise ValueError("give a host, as in http://169.254.169.254 or http://[fd00:ec2::254]")
    return f"http://{match[1]}{match[2] or ''}"


def _writer(value: Any) -> str:
    name = units.tidy(str(value)).lower()
    if name not in _WRITERS:
        raise ValueError(f"choose {' or '.join(_WRITERS)}; a writer of your own goes in plugins")
    return name


def _paths(value: Any) -> tuple[str, ...]:
    items = _items(value, r"[,;]")
    if not all(isinstance(item, str) for item in items):
        raise ValueError("give keys of the state, such as 'history' or 'extra/losses'")
    return tuple(units.tidy(item).strip("/") for item in items)


def _plugins(value: Any) -> tuple[object, ...]:
    if isinstance(value, (list, tuple)):
        return tuple(value)
    return () if value is None else (value,)


def _whole(low: int, high: float = float("inf"), *, optional: bool = False) -> Callable[..., Any]:
    return lambda value: None if optional and units.is_off(value) else units.whole(value, low, high)


def _refusal(name: str, value: object, error: Exception) -> SettingError:
    shown = "..." if isinstance(error, SecretInUrl) else repr(value)
    shown = shown if len(shown) <= 80 else shown[:77] + "..."
    return SettingError(f"{name}={shown} cannot be used: {error}")


def _field(read: Callable[[Any], Any], **options: Any) -> Any:
    def convert(value: Any, field: Any) -> Any:
        try:
            return read(value)
        except (ValueError, OverflowError) as error:
            raise _refusal(field.name, value, error) from None

    converter = attrs.Converter(convert, takes_field=True)
    return attrs.field(converter=converter, metadata={"read": read}, **options)


@attrs.frozen(kw_only=True)
class Settings:
    """The settings of one run, as `docs/settings.md` lists them. Durations are in seconds."""

    directory: Path | str = _field(location)
    signals: tuple[signal.Signals, ...] = _field(_signals, default="TERM, USR1, USR2")
    grace: float = _field(units.seconds, default=30)
    save_every: int | timedelta | Literal["auto"] | None = _field(_interval, default="10m")
    time_limit: float | None = _field(_limit, default=None)
    keep: int = _field(_whole(1), default=3)
    overlap: bool = _field(units.switch, default=True)
    writer: str = _field(_writer, default="safetensors")
    per_rank: tuple[str, ...] = _field(_paths, default=None)
    seed: int | None = _field(_whole(-(2**63), 2**64 - 1, optional=True), default=None)
    requeue: bool = _field(units.switch, default=True)
    max_stalled_attempts: int | None = _field(_whole(1, optional=True), default=3)
    max_requeues: int | None = _field(_whole(0, optional=True), default=None)
    max_timeouts: int | None = _field(_whole(0, optional=True), default=None)
    max_preemptions: int | None = _field(_whole(0, optional=True), default=None)
    cloud: str | None = _field(_cloud, default="auto")
    metadata_url: str | None = _field(_url, default=None)
    exit_code: int = _field(_whole(0, 255), default=75)
    simulate: tuple[Simulation, ...] = _field(_simulations, default=None)
    wandb: bool = _field(units.switch, default=False)
    tensorboard: bool = _field(units.switch, default=False)
    profile_steps: tuple[int, int] | None = _field(plugin_settings.window, default=None)
    profile_ranks: frozenset[int] | None = _field(plugin_settings.ranks, default=0)
    profile_with: tuple[str, ...] = _field(plugin_settings.tools, default="torch")
    nsys_traces: tuple[str, ...] = _field(plugin_settings.traces, default="nvtx, cuda")
    tune: plugin_settings.Tuning | None = _field(plugin_settings.tuning, default=None)
    compile_cache: bool = _field(units.switch, default=False)
    plugins: tuple[object, ...] = _field(_plugins, default=())


def resolve(given: Mapping[str, Any], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Settings from arguments and the environment, which wins, and a line for each override."""
    fields = attrs.fields_dict(Settings)
    for name in given:
        if name not in fields:
            raise SettingError(f"{name!r} is not a setting; {suggest(name, fields)}")
    settings = Settings(**given)

    variables = {_PREFIX + name.upper(): name for name in fields}
    notes = []
    for variable, text in sorted(environ.items()):
        if not variable.upper().startswith(_PREFIX) or not text.strip("\ufeff \t\r\n'\""):
            continue
        field = variables.get(variable.upper())
        if field is None:
            # Not an error: Kubernetes sets REPRIEVE_PORT for a service of that name. The value
            # stays out of the log, since it may be anybody's secret.
            known = [known for known, name in variables.items() if name not in _CODE_ONLY]
            notes.append(f"{variable} is ignored: it is not a setting; {suggest(variable, known)}")
        elif field in _CODE_ONLY:
            notes.append(f"{variable} is ignored: {field} can only be set in the script")
        else:
            try:
                value = fields[field].metadata["read"](text)
            except (ValueError, OverflowError) as error:
                raise _refusal(variable, text, error) from None
            settings = attrs.evolve(settings, **{field: value})
            notes.append(f"{variable}={units.tidy(text)} overrides {field}")
    return settings, notes


def suggest(name: str, known: Iterable[str]) -> str:
    """The nearest right name, or all of them if none is near."""
    choices = {choice.lower().removeprefix("reprieve_"): choice for choice in known}
    near = difflib.get_close_matches(name.lower().removeprefix("reprieve_"), choices, n=1)
    if near:
        return f"did you mean {choices[near[0]]}?"
    return "choose from " + ", ".join(choices.values())
