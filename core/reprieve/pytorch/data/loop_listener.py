"""The interface through which `Progress` and the loaders say where the script is."""

from __future__ import annotations

from typing import Protocol


class LoopListener(Protocol):
    """Is told where the script is. The calls about main loops are not made under a framework."""

    def on_length(self, name: str, length: int, *, is_over: bool = False) -> None:
        """A loop has said how long the run is. `name` is that of the number, for a message."""

    def on_last_step(self, step: int) -> None: ...

    def on_loader(self, name: str, loader: object) -> None: ...

    def is_in_state(self, value: object) -> bool: ...

    def on_skipped_loop(self) -> None:
        """The script has come to a main loop that was over before the checkpoint."""

    def on_main_loop(self, *, ends_set_up: bool) -> None: ...

    def on_main_loop_end(self) -> None: ...

    def on_return_to_pass(self) -> None:
        """The script has come to the batch loop in which the checkpoint was made."""

    def on_boundary(self) -> None:
        """An epoch has begun, or a pass over a loader has ended."""
