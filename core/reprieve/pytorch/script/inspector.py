"""Decides when to look at the script's frames, and warns of what it finds there."""

from __future__ import annotations

from collections.abc import Callable, Collection

from reprieve.pytorch.data.progress import Progress


class ScriptInspector:
    """A guard builds this on entry, while the frame with its `with` statement is on the stack.

    `reached` returns the ids of the objects that a resume restores. `is_ignored` says whether the
    setting `ignore` lists a name.
    """

    def __init__(
        self,
        progress: Progress,
        *,
        reached: Callable[[], Collection[int]],
        is_ignored: Callable[[str], bool],
    ) -> None:
        self._progress, self._reached, self._is_ignored = progress, reached, is_ignored

    def at_step(self) -> int | None:
        """Called in each step that takes the slow path. Returns the next step that has to."""
        return None

    def at_save(self) -> None:
        """Called on the training thread, just before the state is captured for a save."""

    def at_exit(self) -> None:
        """Called when the guarded block has come to its end without an error."""
