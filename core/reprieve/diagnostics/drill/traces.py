"""Reads the traces of a run's ranks. `pytorch/drill/probe.py` describes their records."""

from __future__ import annotations

import contextlib
import json
import socket
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# The paths of the global random state begin with this, in the `state` of a record.
RANDOM_PREFIX = ".random/"


class Trace:
    """The records of all ranks and all attempts of one run, as far as they have been polled."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        self._earliest: dict[tuple[int, str, int], Record] = {}
        self.records: list[Record] = []

    def poll(self) -> list[Record]:
        """Read and return the new records. Each one is given its `rank`."""
        new_records = []
        for path in self._folder.glob("trace-*.jsonl"):
            rank = int(path.stem.removeprefix("trace-"))
            for line in self._new_lines(path):
                # A line may be empty, or cut short by a kill.
                with contextlib.suppress(ValueError):
                    new_records.append(json.loads(line) | {"rank": rank})
        for record in new_records:
            self._earliest.setdefault((record["rank"], record["at"], record["step"]), record)
        self.records += new_records
        return new_records

    def _new_lines(self, path: Path) -> list[bytes]:
        """Return the complete lines that a file has gained. The last line may still be growing."""
        offset = self._offsets.get(path, 0)
        with path.open("rb") as file:
            file.seek(offset)
            complete, newline, _ = file.read().rpartition(b"\n")
        self._offsets[path] = offset + len(complete) + len(newline)
        return complete.splitlines()

    def select(self, at: str, **fields: Any) -> list[Record]:
        """Return the records that were made `at` a place, and that have the given values."""
        return [
            record
            for record in self.records
            if record["at"] == at and fields.items() <= record.items()
        ]

    def get(self, rank: int, at: str, step: int) -> Record | None:
        """Return the earliest such record. A step that is repeated after a kill has several."""
        return self._earliest.get((rank, at, step))

    def counterpart(self, record: Record) -> Record | None:
        """Return this run's record of the same rank, place and step as another run's record."""
        return self.get(record["rank"], record["at"], record["step"])

    def local_pids(self, after_attempt: int) -> list[int]:
        """Return the process ids of the ranks on this machine, in the later attempts."""
        starts = self.select("start", host=socket.gethostname())
        return [record["pid"] for record in starts if record["attempt"] > after_attempt]

    @property
    def steps(self) -> int:
        """The step at which the run ended, or 0 if it has not ended."""
        return min((record["step"] for record in self.select("end")), default=0)

    @property
    def finished(self) -> bool:
        """Whether a run that has ended did so by itself, before the drill stopped it."""
        return not self.select("end", finished=False)

    @property
    def epoch_end(self) -> int | None:
        """The last step of the first epoch or pass, if the run got past it."""
        steps = self.select("step", rank=0)
        for record in steps:
            if record["epoch_and_passes"] != steps[0]["epoch_and_passes"]:
                return int(record["step"]) - 1
        return None
