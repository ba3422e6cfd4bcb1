"""How the ranks agree on a safe point, through a key-value store, without talking on every step.

Each rank has a watcher thread that is blocked on the key of the next round.

1. A rank that has a notice writes that key.
2. Each watcher holds its training thread at the next safe point, and publishes the number of the
   last safe point that it passed.
3. The last watcher to publish writes the target, which is the largest of those numbers plus one.
4. Each watcher records the target, and lets its training thread go on.

No rank can pass the target without knowing of it: the rank had not reached the target when it
published, and it passes no safe point from then until it knows. A training thread that is stuck in
a collective blocks nobody, since only the watchers talk.

The target is written with set-if-absent. A watcher that runs out of patience writes "given up" in
the same way, so either all ranks learn a target or none does.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time

from reprieve.notice import Notice, decode_notice, encode_notice, strongest
from reprieve.runtime.kvstore import Store, StoreLost
from reprieve.util import threads
from reprieve.util.log import log

PATIENCE_S = 10.0

_OPEN, _CLOSED, _GIVEN_UP = "open", "closed", "given up"


class StoreAgreement:
    """`waiting` is a connection that only the watcher uses. All keys start with `prefix`."""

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
        # The training thread is held, or a target lies ahead. An ordinary step tests only this.
        self._busy = False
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
            # The hold starts at once, so that a single process stops at its very next safe point.
            self._held = self._busy = True
            number = self._round
        self._store.claim(self._key(number, "state"), _OPEN)

    def reach(self, point: int) -> Notice | None:
        with self._lock:
            if not self._busy:
                self._passed = point
                return None
            # The wait is counted in slices, so that a suspension is not taken for a silent store.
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
        """Wake and join the watcher. Waking while Python shuts down would abort the process."""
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
            pass  # The listener reports the loss, through its own connection.
        finally:
            with self._lock:
                self._closing.set()
                self._held = False
                self._released.notify_all()

    def _take_part(self) -> bool:
        """Take part in one round, and return whether there can be another."""
        with self._lock:
            self._held = self._busy = True
            passed, offered, self._pending = self._passed, self._pending, None
        answer = self._publish(passed, offered)
        if answer == _CLOSED:
            return False
        with self._lock:
            if answer != _GIVEN_UP:
                point, encoded = json.loads(answer)
                if notice := strongest(self._targets.get(point), decode_notice(encoded)):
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
        store.put(self._key(number, self._rank), json.dumps([passed, encode_notice(offered)]))
        if store.add(self._key(number, "count"), 1) < self._world_size:
            return store.wait(target, self._patience_s) or store.claim(target, _GIVEN_UP)

        # One rank reads every key. If all did, a round would cost the square of the world size.
        keys = [self._key(number, rank) for rank in range(self._world_size)]
        reports = [json.loads(text) for text in store.fetch(keys)]
        notice = strongest(*(decode_notice(encoded) for _, encoded in reports))
        point = max(passed for passed, _ in reports) + 1
        answer = store.claim(target, json.dumps([point, encode_notice(notice)]))
        # All ranks have published, so all are done with the keys of the previous round.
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
        # A stop is requested again and again until the deadline. The pause lets training move on.
        elif not self._closing.wait(self._patience_s / 10):
            self.request(notice)
