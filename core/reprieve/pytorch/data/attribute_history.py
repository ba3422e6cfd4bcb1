"""What a checkpoint holds of the attributes of a dataset or a stream, and of the collator.

A batch is not always built from the attributes as they are at the save. Workers have the copies
that they started with, a stream is replayed from the start of its pass, and a framework may have
read a batch ahead, which a resume has to build again.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from reprieve.pytorch.data.attribute_state import AttributeState, Following, Snapshot

_END = object()


class AttributeHistory:
    """`read_ahead` is how many batches may have been read, and not yet have been trained on.

    With `restores`, a load restores the attributes. Otherwise the run does that.
    """

    def __init__(
        self, state: AttributeState, following: Following, read_ahead: int, *, restores: bool
    ) -> None:
        self.state, self._restores = state, restores
        self._hosted, self._may_read_ahead = following.hosted, following.may_read_ahead
        self.start: Snapshot | None = None  # When the workers started, or else the pass.
        self._saved: Mapping[str, Any] | None = None  # Until the first draw after a load.
        self._has_loaded = False
        self._present: Snapshot | None = None  # What to return to, while the past is repeated.
        self._before_ahead: Snapshot = {}
        self._to_read_again = 0
        self._reads = 0
        self._before_reads: collections.deque[Callable[[], Snapshot]] | None = None
        self._read_ahead = read_ahead

    def load(self, record: Mapping[str, Any] | None) -> None:
        self._saved, self._present, self._to_read_again = record, None, 0
        self.start = record["start"] if record else None
        if record is not None:
            self._has_loaded = True
            self.state.learn(record["now"])
        if self._restores and self._has_loaded:
            # Without a record, set-up code is to draw what it first drew.
            self.state.restore(record["now"] if record else {})

    def lazy_record(self, *, is_read_ahead: bool) -> Callable[[], dict[str, Any] | None]:
        """`is_read_ahead` says that batches may be read before the result is called."""
        if is_read_ahead and self._before_reads is None:
            self._before_reads = collections.deque(maxlen=self._read_ahead)
        return functools.partial(self._record, self.start, self._reads, self._saved)

    def _record(
        self, start: Snapshot | None, reads: int, saved: Mapping[str, Any] | None
    ) -> dict[str, Any] | None:
        now = self.state.capture()
        if start is None and not now:
            return None
        ahead, before_reads = self._reads - reads, self._before_reads or ()
        if saved is not None and not ahead:
            ahead, before = saved["ahead"], saved["before"]
        elif 0 < ahead <= len(before_reads):
            before = before_reads[-ahead]()
        else:
            ahead, before = 0, {}
        # Checkpoints store these keys, so they must never change.
        return {"start": start, "before": before, "ahead": ahead, "now": now}

    def begin_pass(self, *, is_resumed: bool) -> bool:
        """Return whether this is a saved pass. If so, `catch_up` must come before its reads."""
        saved, self._saved = self._saved, None
        if saved is None or not is_resumed:
            return False
        # A plain loop has run the top of its epoch again, which must not count twice.
        is_undone = self._restores and not self._hosted
        self._present = saved["now"] if is_undone else self.state.capture()
        self._before_ahead = saved["before"]
        self._to_read_again = saved["ahead"] if self._may_read_ahead else 0
        return True

    def start_workers(self, *, as_saved: bool) -> Callable[[], None] | None:
        """Return what a worker that starts now has to call, if it is to be like the saved ones."""
        self._present, self._to_read_again = None, 0
        if as_saved and self.start is not None:
            return functools.partial(self.state.restore, self.start)
        self.start = self.state.capture()
        return None

    def catch_up(self) -> None:
        """Give the attributes the values from which the next batch is to be read."""
        if self._present is not None and self._to_read_again:
            self.state.restore(self._before_ahead)
        else:
            self._return_to_present()

    def _return_to_present(self) -> None:
        present, self._present, self._to_read_again = self._present, None, 0
        if present is not None:
            self.state.restore(present)

    def reading(self, items: Iterator[Any]) -> Iterator[Any]:
        """Return `items`, each of which this process reads when it is asked for."""
        return self._counted(items) if self._may_read_ahead and self.state else items

    def _counted(self, items: Iterator[Any]) -> Generator[Any]:
        while True:
            if self._before_reads is not None:
                if not self._reads & (self._reads - 1):
                    self.state.capture()  # This finds out what changes in place.
                self._before_reads.append(self.state.capture_lazily())
            self._reads += 1
            item = next(items, _END)
            if self._to_read_again:
                self._to_read_again -= 1
                if not self._to_read_again or item is _END:
                    self._return_to_present()
            if item is _END:
                return
            yield item
