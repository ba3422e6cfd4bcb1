"""Opens a checkpoint for reading, outside a resume. `reprieve export` is built on this too.

`source` picks the checkpoint and `entries` lists its keys. `plain` reads those as plain values, and
`filling` and `attributes` read them into live objects. `ranks` deals with several ranks, `split`
with state that the script has divided among them, and `own_run` with a guard that is open.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping
from typing import Any

import attrs

from reprieve.errors import ReprieveError, SettingError, describe
from reprieve.pytorch import rng
from reprieve.pytorch.load import own_run, plain, ranks, source, split
from reprieve.pytorch.load.entries import Entry
from reprieve.pytorch.load.filling import Filler
from reprieve.pytorch.load.source import Source
from reprieve.pytorch.state.deepspeed import engines
from reprieve.util.garbage import gc_paused

__all__ = ["Checkpoint", "load"]


@attrs.frozen(kw_only=True, eq=False)
class Checkpoint:
    """What `load` has read. `metrics` are those that the run reported for this step."""

    step: int
    metrics: dict[str, float]
    state: dict[str, Any] = attrs.field(repr=lambda state: f"<{', '.join(state)}>")


def load(
    path: str | os.PathLike[str],
    state: Mapping[str, Any] | None = None,
    *,
    at: int | str | None = None,
) -> Checkpoint:
    """Read a checkpoint, and change nothing in its folder. The run may be going on meanwhile.

    `path` is a run's folder or one checkpoint. `at` is a step, "latest", "best" or a pin's name.

    With `state`, only its keys are read, into the objects that it has. A key whose value is None
    gets a plain value, such as a `state_dict`. Without `state`, all keys are read as plain values.
    No process group is needed. But if `state` is sharded, all ranks that share it must call this.
    """
    if not (state is None or isinstance(state, Mapping)):
        raise SettingError(
            f"state is a {type(state).__name__}; give a dict, such as {{'model': model}}, and "
            "name a checkpoint with at="
        )
    live = {key: value for key, value in (state or {}).items() if value is not None}
    own_run.drop_metrics(live)
    if live:
        engines.discover()
    filler, peers = Filler(live), ranks.Peers.of(live)

    def read(found: Source) -> Checkpoint:
        joiner = split.Joiner(found)
        if state is None:
            entries = _all_whole(found, joiner)
        else:
            entries = {
                key: joiner.for_live(key, live[key]) if key in live else joiner.whole(key)
                for key in state
            }
        keys = list(entries)
        unfilled = {key: entry for key, entry in entries.items() if key not in live}
        if peers.is_first:
            # A job of the same size gets each rank's own state, as it does on a resume.
            shared = unfilled if found.is_own_rank else entries
            shared = {key: entry for key, entry in shared.items() if not joiner.is_joined(key)}
            ranks.warn_of_differences(found, joiner.comparison, shared)
        values = plain.read(found, unfilled)
        filler.read(found, {key: entries[key] for key in live})
        contents = found.checkpoint.manifest
        return Checkpoint(
            step=contents.step,
            metrics=dict(contents.metrics),
            state={key: values.get(key) for key in keys},
        )

    with rng.kept(), gc_paused():
        try:
            loaded = source.read(path, at, read, peers)
            loaded.state.update(filler.apply())
        except (ReprieveError, OSError) as error:
            if not filler.has_written:
                raise
            raise ReprieveError(
                f"{describe(error)}. A part of {', '.join(map(repr, live))} has been overwritten, "
                "so load another checkpoint before you use it"
            ) from error
    if isinstance(state, MutableMapping):
        state.update({key: new for key, new in loaded.state.items() if new is not state[key]})
    return loaded


def _all_whole(found: Source, joiner: split.Joiner) -> dict[str, Entry]:
    """A pipeline's model can be joined, which its optimizers must not keep from being loaded."""
    entries = {}
    for key in found.entries.listed():
        try:
            entries[key] = joiner.whole(key)
        except split.Split as error:
            if joiner.holds_modules(key):
                raise
            found.warnings.append(f"{key!r} is left out: {error}")
    return entries
