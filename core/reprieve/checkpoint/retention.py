"""Which checkpoints are kept after a commit."""

from __future__ import annotations

from collections.abc import Sequence

import attrs


@attrs.frozen(kw_only=True)
class CheckpointInfo:
    """What retention needs to know of a complete checkpoint."""

    name: str
    from_snapshot: bool


def retain(checkpoints: Sequence[CheckpointInfo], keep: int | None) -> set[str]:
    """Return the names to keep of `checkpoints`, which are listed newest first.

    The newest `keep` of those that the script saved are kept, or with None all of them. A committed
    snapshot never takes the place of one. The newest snapshot stays for as long as a resume would
    use it, or there is a free place.
    """
    kept = [each for each in checkpoints if not each.from_snapshot][:keep]
    snapshot = next((each for each in checkpoints if each.from_snapshot), None)
    if snapshot and (snapshot == checkpoints[0] or keep is None or len(kept) < keep):
        kept.append(snapshot)
    return {each.name for each in kept}
