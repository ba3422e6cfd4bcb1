"""The datasets and streams of Hugging Face's `datasets`. Every use of its private API is here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from reprieve.pytorch.data.content import is_instance_of


def is_table(dataset: object) -> bool:
    return is_instance_of(dataset, "datasets.arrow_dataset", "Dataset")


def indices_of(dataset: Any) -> Any:
    """Return the rows of its table that a split or a shuffle has chosen, or None for all."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()


def stored_columns(dataset: Any, rows: Sequence[int]) -> dict[str, list[Any]]:
    """Return some rows by column, as they are stored. No transform or decoder is run."""
    if dataset._indices is not None:
        rows = [dataset._indices.fast_slice(row, 1).column(0)[0].as_py() for row in rows]
    values = [dataset.data.fast_slice(row, 1).to_pylist()[0] for row in rows]
    return {name: [row[name] for row in values] for name in dataset.column_names}


def has_shuffle_buffer(stream: object) -> bool:
    """Whether this is a stream of `datasets` that has been through `shuffle()`.

    The `state_dict` of such a stream leaves the buffer out, so a resume from that state would skip
    the samples that were in the buffer.
    """
    if not any(base.__module__.startswith("datasets.") for base in type(stream).__mro__):
        return False
    # The stream is a tree of stages, each of which reads from one other stage or from several.
    stages: list[Any] = [getattr(stream, "_ex_iterable", None)]
    while stages:
        stage = stages.pop()
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        if upstream := getattr(stage, "ex_iterable", None):
            stages.append(upstream)
        stages.extend(getattr(stage, "ex_iterables", ()))
    return False
