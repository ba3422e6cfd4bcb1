"""What `reprieve doctor` can tell of a run's folder: by writing to it, and from its journal."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from reprieve.checkpoint import journal
from reprieve.checkpoint.history import History
from reprieve.checkpoint.locate import storage_at
from reprieve.checkpoint.storage import Storage
from reprieve.checkpoint.timing import PastTimings, Timings
from reprieve.cluster.preflight import filesystem, time_budget
from reprieve.errors import describe
from reprieve.event import Event, Finding
from reprieve.plugins import registry
from reprieve.settings import Settings
from reprieve.util.files import TEMPORARY
from reprieve.util.units import show_bytes, show_seconds

_BLOCK, _BLOCKS = 1 << 22, 16


def recorded(events: Sequence[Event]) -> list[Finding]:
    return [
        Finding(*(str(event.details.get(field.name)) for field in attrs.fields(Finding)))
        for event in events
        if event.kind == "finding"
    ]


def last_size(events: Sequence[Event]) -> int | None:
    sizes = [event.details.get("bytes") for event in events if event.kind == "save"]
    return next((size for size in reversed(sizes) if isinstance(size, int)), None)


def check(settings: Settings, size: int | None, say: Callable[[str], None]) -> list[Finding]:
    """`size` is a checkpoint's, if it is not to be taken from the journal. No folder is made."""
    place = nearest = settings.directory
    found = []
    if isinstance(place, Path):
        found += filesystem.check(place, os.environ)
        nearest = next(path for path in (place, *place.parents) if os.path.lexists(path))
    target = storage_at(nearest)
    try:
        events = journal.read(target) if nearest == place else []
        speed = target.retry(lambda: _write_speed(target))
    except OSError as error:
        problem = f"{place} cannot be written ({describe(error)})"
        return [*found, Finding("writable", problem, "choose a folder that can")]
    free, history = target.free_bytes(), PastTimings.of(History(events=events))
    room = f", and has {show_bytes(free)} free" if isinstance(place, Path) else ""
    say(f"{place} takes {show_bytes(speed)}/s from one stream{room}")

    last = [event for event in events if event.attempt == events[-1].attempt]
    found += (each for each in recorded(last) if each.check != "fit")
    found += _check_window(settings, events)
    if size is None:
        size = last_size(events)
    else:
        history = attrs.evolve(history, saves=())
    if size is None:
        say("nothing has been saved there; give --size to check the room and the speed")
        return found
    if not history.saves:
        history = attrs.evolve(history, saves=[size / speed])
    pace = Timings(history)
    say(f"a checkpoint of {show_bytes(size)} takes about {show_seconds(pace.save_s)}")

    kept = min(settings.keep, sum(event.kind == "save" for event in events))
    needed = size * (settings.keep + 1 - kept)
    if needed > free:
        problem = f"keep={settings.keep} needs {show_bytes(needed)}, and {show_bytes(free)} is free"
        found.append(Finding("room", problem, "free some, keep fewer, or choose another folder"))
    return [*found, *filter(None, [time_budget.check(pace, settings.grace)])]


def _check_window(settings: Settings, events: Sequence[Event]) -> list[Finding]:
    saves = [event for event in events if event.kind == "save"]
    if not saves:
        return []
    found = registry.check_passed(settings, saves[-1].step)
    if saves[-1].details.get("reason") == "finished":
        found += registry.check_total(settings, saves[-1].step, exact=True)
    return found


def _write_speed(target: Storage) -> float:
    name, block = f"{TEMPORARY}doctor-{secrets.token_hex(6)}", os.urandom(_BLOCK)
    # A live run may need what room there is.
    blocks = max(1, int(min(_BLOCKS, target.free_bytes() / 4 / _BLOCK)))
    began = time.monotonic()
    try:
        with target.writing(name, _BLOCK * blocks) as write:
            for _ in range(blocks):
                write(block)
        return _BLOCK * blocks / (time.monotonic() - began)
    finally:
        with contextlib.suppress(OSError):
            target.remove(name)
