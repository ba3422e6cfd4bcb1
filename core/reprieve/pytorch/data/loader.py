"""`run.loader`: any loader, with a pass and a position that survive a restart."""

from __future__ import annotations

import inspect
import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from reprieve.errors import ReprieveError, SettingError
from reprieve.pytorch.data import dispatch
from reprieve.pytorch.data.seeding import derive
from reprieve.pytorch.data.source import Move, Seeds

if TYPE_CHECKING:
    from reprieve.pytorch.data.progress import Progress

T = TypeVar("T")


class Loader(Generic[T]):
    """A resumable view of a loader. Attributes that it lacks are the wrapped loader's."""

    def __init__(
        self,
        loader: Iterable[T],
        name: str | None,
        progress: Progress,
        saved: Mapping[str, Any] | None,
        first_pass: int,
    ) -> None:
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise SettingError(
                f"run.loader needs something to iterate, not a {type(loader).__name__}"
            )
        self._loader, self._name, self._progress = loader, name or "", progress
        self._label = "the loader" if name is None else f"the loader {name!r}"
        # A generator has one pass, and goes on from where a `break` left it.
        self._one_shot = isinstance(loader, Iterator) and not inspect.isfunction(
            type(loader).__iter__
        )

        own = progress.rank if progress.seeded_apart else 0
        self._salt = (
            saved["salt"] if saved and "moved" not in saved else dispatch.order_salt(loader, own)
        )
        seeds = Seeds(
            order=derive(progress.seed, name, "order", self._salt),
            noise=derive(progress.seed, name, "noise", dispatch.noise_rank(loader, progress.rank)),
        )
        self._source = dispatch.source_for(loader, seeds, self._label)

        self._number = first_pass - 1  # of the pass that is open, or was last
        self._position = 0
        self._open = False
        self._drawn = False  # in this attempt
        self._batches: Generator[T] | None = None
        self._holder: object = None  # stands for the loop that is drawing from the open pass
        self._cycled_to: float = 0
        self._done = 0  # passes that fed steps since the epoch began
        self._again = 0  # how many of those a resumed loop is about to ask for again
        self._blank = self._state()
        if saved and saved["kind"] == self._source.KIND and self._has_moved(saved):
            saved = self._moved(saved)
        self._initial = saved or self._blank
        if saved:
            self._load(saved)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True  # a stream has no length to ask for

    def __getattr__(self, name: str) -> Any:
        # Not the wrapped loader's state_dict: this one is saved with the run already.
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[T]:
        progress = self._progress
        if progress.setting_up and not self._one_shot and not self._drawn:
            self._load(self._blank)  # it gets what it got in the first attempt
        if self._again and progress.repeats_passes():
            self._again = self._again - 1 if progress.mid_epoch else 0
            return
        if self._holder is not None and not self._one_shot:
            self._end_pass()  # an earlier loop still has it, so this is a new pass
        # What a resumed pass had delivered, it had delivered to steps.
        began = -1 if self._open else progress.steps
        holder = self._holder = object()
        try:
            while self._holder is holder and (found := self._draw()):
                yield found[0]
                if self._holder is not holder and not progress.closed:
                    raise ReprieveError(
                        f"{self._label} was started again inside a loop over it; wrap a second "
                        "one under another name"
                    )
        finally:
            if self._holder is holder:
                self._holder = None
                if progress.steps != began or progress.hosted:
                    self._done, progress.idle_since = self._done + 1, progress.steps
                if not self._one_shot:
                    self._end_pass()

    def enumerate(self, start: int = 0) -> Iterator[tuple[int, T]]:
        """Like `enumerate`, with the index that an undisturbed run would have."""
        for batch in self:
            yield start + self._position - 1, batch

    def cycle(self, steps: int | None = None) -> Iterator[T]:
        """Pass after pass, until `run.steps` is `steps`. A finished run gets nothing more."""
        limit = float("inf") if steps is None else self._progress.count("steps", steps)
        self._progress.enter_loop()
        if steps is not None:
            self._progress.on_last_step(int(limit))
        return self._cycle(limit)

    def _steps_left(self, passes: int) -> float:
        """In `passes` passes, with the open one. For the end of an attempt's first step."""
        try:
            batches = len(self)
        except Exception:  # a stream may raise anything
            return math.inf
        resumed = self._initial["pass"] == self._number
        each = max(1, self._position - (self._initial["position"] if resumed else 0))
        return math.ceil((batches - self._position) / each) + (passes - 1) * math.ceil(
            batches / each
        )

    def _cycle(self, limit: float) -> Iterator[T]:
        progress = self._progress
        if limit <= self._cycled_to and progress.finished:
            return
        self._cycled_to = max(self._cycled_to, limit)
        empty = 0
        # The pass stays open at the end, so that a run that is extended goes on exactly.
        with progress.looping():
            while progress.steps < limit:
                if found := self._draw():
                    empty = 0
                    yield found[0]
                elif (empty := empty + 1) > 1:
                    raise ReprieveError(
                        f"{self._label} yields no batches, so it cannot be cycled; it is empty, "
                        "smaller than a batch, or a generator that is used up"
                    )

    def _draw(self) -> tuple[T] | None:
        """The open pass's next batch, or the first of a new one. None ends the pass."""
        observe = self._progress.observe_draw
        return self._next_batch() if observe is None else observe(self, self._next_batch)

    def _next_batch(self) -> tuple[T] | None:
        if self._batches is None:
            if not self._open:
                if self._one_shot and self._position:
                    return None
                self._number, self._position, self._open = self._number + 1, 0, True
            self._batches = self._source.batches(self._number, self._position)
            self._drawn = True
        for batch in self._batches:
            self._position += 1
            if torch.is_grad_enabled():
                self._progress.drawn_at = self._progress.steps
            return (batch,)
        self._end_pass()
        return None

    def _end_pass(self) -> None:
        self._open = False
        self._let_go()

    def _let_go(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()

    def _state(self) -> dict[str, Any]:
        return {
            "kind": self._source.KIND,
            "salt": self._salt,
            "pass": self._number,
            "position": self._position,
            "open": self._open,
            "cycled_to": self._cycled_to,
            "done": self._done,
            "source": self._source.state_dict(),
            "spread": self._source.spread(self._number),
        }

    def _has_moved(self, saved: Mapping[str, Any]) -> bool:
        """The number of shares can change at one world size too, with tensor parallelism."""
        deals = (each.get("deal") for each in (saved.get("spread", {}), self._blank["spread"]))
        return "moved" in saved or len({deal["ranks"] for deal in deals if deal}) > 1

    def _moved(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        move = Move(
            state=saved["source"],
            spread=saved.get("spread", {}),
            number=saved["pass"],
            position=saved["position"],
            is_open=saved["open"],
            alike=saved.get("moved", {}).get("alike", False),
            may_restart="loader" in self._progress.settings.per_rank,
        )
        source, position = self._source.move(move)
        return {**saved, "source": source, "position": position}

    def _load(self, state: Mapping[str, Any]) -> None:
        if state["kind"] != self._source.KIND:
            raise ReprieveError(
                f"{self._label} has changed its kind (map-style, stream, prepared) since it was "
                "saved; give the new one a name of its own"
            )
        self._number, self._position, self._open = state["pass"], state["position"], state["open"]
        self._cycled_to, self._done, self._again = state["cycled_to"], state["done"], state["done"]
        self._source.load_state_dict(state["source"])

    def _rewind(self) -> None:
        """Forget what set-up code has drawn, such as a look at the first batch."""
        if self._drawn and not self._one_shot:
            self._holder = None
            self._let_go()
            self._load(self._initial)

    def _close(self) -> None:
        self._holder = None
        self._let_go()
        self._source.close()
