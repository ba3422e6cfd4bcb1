"""How ranks agree on a safe point, over any key-value store, without talking on every step.

Each rank has a watcher thread that is blocked on the next round's key.

1. A rank with a notice writes that key.
2. Each watcher holds its training thread at its next safe point, and publishes the last one passed.
3. The last to publish writes the target: the largest of these plus one.
4. Each watcher records the target and lets its training thread go.

No rank can pass the target unaware: it had passed less when it published, and passes nothing more
until it knows. A training thread that is stuck in a collective blocks nobody, since watchers talk.

The target is written with set-if-absent. A watcher that runs out of patience writes "given up" the
same way, so either all ranks learn a target or none does.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time

import attrs

from reprieve.notice import Notice, strongest
from reprieve.runtime.kvstore import Store, StoreLost
from reprieve.util import threads
from reprieve.util.log import log

PATIENCE_S = 10.0

_OPEN, _CLOSED, _GIVEN_UP = "open", "closed", "given up"


class StoreAgreement:
    """`waiting` is a connection for the watcher alone. Keys start with `prefix`."""

    def __init__(
        self,
        store: Store,
        waiting: Store,
        *,
        prefix: str,
        rank: int,
        world_size: int,
        patience_s: float | None = None,
    ) -> None:
        self._store, self._waiting, self._prefix = store, waiting, prefix
        self._rank, self._world_size = rank, world_size
        self._patience_s = patience_s or PATIENCE_S
        self._lock = threading.Lock()
        self._released = threading.Condition(self._lock)
        self._passed = 0
        self._busy = False  # held, or a target lies ahead: the one thing that a quiet step tests
        self._held = False
        self._targets: dict[int, Notice] = {}
        self._pending: Notice | None = None
        self._round = 0
        self._closing = threading.Event()
        self._watcher = threads.start("agreement", self._watch)

    def request(self, notice: Notice) -> None:
        with self._lock:
            if self._closing.is_set():
                return
            self._pending = strongest(self._pending, notice)
            # Held at once, so that a lone process stops at the very next safe point.
            self._held = self._busy = True
            number = self._round
        self._store.claim(self._key(number, "state"), _OPEN)

    def reach(self, point: int) -> Notice | None:
        with self._lock:
            if not self._busy:
                self._passed = point
                return None
            # Counted in slices, so that time spent suspended is not mistaken for a silent store.
            slices = 0
            while self._held:
                slices += not self._released.wait(self._patience_s / 10)
                if slices > 40:
                    raise StoreLost("the ranks' store has stopped answering")
            self._passed = point
            notice = self._targets.pop(point, None)
            self._busy = bool(self._targets)
            return notice

    def close(self) -> None:
        """Wake and join the watcher: one that wakes while Python shuts down aborts the process."""
        self._closing.set()
        give_up = time.monotonic() + self._patience_s
        while self._watcher.is_alive() and time.monotonic() < give_up:
            number = self._round
            with contextlib.suppress(StoreLost):
                if self._store.claim(self._key(number, "state"), _CLOSED) == _OPEN:
                    self._store.claim(self._key(number, "target"), _CLOSED)
            self._watcher.join(0.05)

    def _key(self, number: int, name: str | int) -> str:
        return f"{self._prefix}/round/{number}/{name}"

    def _watch(self) -> None:
        try:
            while self._waiting.wait(self._key(self._round, "state"), None) == _OPEN:
                if not self._take_part():
                    break
        except StoreLost:
            pass  # the driver learns of it through its own connection
        finally:
            with self._lock:
                self._closing.set()
                self._held = False
                self._released.notify_all()

    def _take_part(self) -> bool:
        """See one round through. Return whether there can be another."""
        with self._lock:
            self._held = self._busy = True
            passed, offered, self._pending = self._passed, self._pending, None
        answer = self._publish(passed, offered)
        if answer == _CLOSED:
            return False
        with self._lock:
            if answer != _GIVEN_UP:
                point, fields = json.loads(answer)
                if fields and (notice := strongest(self._targets.get(point), Notice(**fields))):
                    self._targets[point] = notice
            self._round += 1
            # A notice that came during the round needs the next one.
            again = self._held = self._pending is not None
            self._released.notify_all()
        if again:
            self._waiting.claim(self._key(self._round, "state"), _OPEN)
        if answer == _GIVEN_UP and offered is not None:
            self._after_giving_up(offered)
        return True

    def _publish(self, passed: int, offered: Notice | None) -> str:
        store, number = self._waiting, self._round
        target = self._key(number, "target")
        store.put(self._key(number, self._rank), json.dumps([passed, _fields(offered)]))
        if store.add(self._key(number, "count"), 1) < self._world_size:
            return store.wait(target, self._patience_s) or store.claim(target, _GIVEN_UP)

        # One rank reads every key. If all did, a round would cost the square of the world size.
        keys = [self._key(number, rank) for rank in range(self._world_size)]
        reports = [json.loads(text) for text in store.fetch(keys)]
        notice = strongest(*(Notice(**fields) for _, fields in reports if fields))
        point = max(passed for passed, _ in reports) + 1
        answer = store.claim(target, json.dumps([point, _fields(notice)]))
        # Everyone has published, so everyone is done with the round before.
        for key in keys + [self._key(number - 1, name) for name in ("state", "count", "target")]:
            store.delete(key)
        return answer

    def _after_giving_up(self, notice: Notice) -> None:
        if not notice.stop:
            log.warning(
                "gave up a save (%s): not every rank answered within %g s",
                notice.reason,
                self._patience_s,
            )
        # A stop is asked for until the deadline ends it. The pause lets training move meanwhile.
        elif not self._closing.wait(self._patience_s / 10):
            self.request(notice)


def _fields(notice: Notice | None) -> dict[str, object] | None:
    return None if notice is None else attrs.asdict(notice)
