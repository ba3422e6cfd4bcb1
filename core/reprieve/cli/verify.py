"""`reprieve verify`: every file of every checkpoint against its checksum."""

from __future__ import annotations

from typing import Any

from reprieve.checkpoint import checksums, manifest
from reprieve.checkpoint.folder import RunFolder, newest_first
from reprieve.checkpoint.manifest import Damaged
from reprieve.util import threads
from reprieve.util.progress_log import log_progress
from reprieve.util.units import show_bytes


def check(folder: RunFolder, name: str) -> dict[str, Any] | None:
    """None if a live run has pruned the checkpoint meanwhile."""
    try:
        found = folder.complete(name)
        manifest.check_trees(found.manifest)

        def verify(item: tuple[str, Any]) -> None:
            checksums.verify(folder.storage, f"{found.folder}/{item[0]}", item[1])
            advance(item[1]["bytes"])

        with log_progress(f"verifying {name}", found.manifest.size) as advance:
            threads.each(verify, list(found.manifest.entries()), folder.storage.streams)
    except (Damaged, FileNotFoundError) as fault:
        gone = bool(newest_first([name])) and name not in folder.checkpoints()
        return None if gone else {"name": name, "fault": str(fault), "bytes": None}
    return {"name": name, "fault": None, "bytes": found.manifest.size}


def render(result: dict[str, Any]) -> str:
    fault = result["fault"]
    verdict = f"damaged: {fault}" if fault else f"good, {show_bytes(result['bytes'])}"
    return f"{result['name']}  {verdict}"
