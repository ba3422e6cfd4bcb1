"""How the launchers of one rendezvous talk, through its store.

A call to the store can block for minutes when a cable is cut. So a thread makes the calls, and the
launcher only looks at what that thread has last seen, and when.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from reprieve.launcher.rendezvous import Group
from reprieve.util import threads
from reprieve.util.clock import AwakeClock

_POLL_S, _BEAT_S = 0.2, 0.5
_TOPICS = ("notice", "alarm", "regroup")

# Takes a name that is new in the round, this node's value, and what node 0 does with all of them.
Exchange = Callable[[str, Any, Callable[[list[Any]], Any]], Any]


class Link:
    """`status` goes to node 0 with each heartbeat. What that makes of all of them is `digest`."""

    def __init__(
        self,
        group: Group,
        clock: AwakeClock,
        patience: float,
        *,
        summarise: Callable[[list[Any]], Any],
        wake: Callable[[], None],
    ) -> None:
        self.node, self.nodes, self._store = group.node, group.nodes, group.store
        self._clock, self._patience = clock, patience
        self._summarise, self._wake = summarise, wake
        self.status: Any = None
        self.digest: Any = None
        self._round = 0
        self._heard: dict[str, Any] = {}
        self._outbox: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        watched = range(self.nodes) if self.node == 0 else [0]
        self._beats: dict[int, tuple[Any, float]] = dict.fromkeys(watched, (None, clock.now))
        self._lost: set[int] = set()
        self._failed = self._closed = False
        if self.nodes > 1:
            threads.start("link", self._serve)

    @property
    def lost(self) -> set[int]:
        """The nodes that have been silent for too long. None of them comes back."""
        if self.nodes > 1:
            late = self._clock.now - self._patience
            self._lost |= {node for node, (_, at) in list(self._beats.items()) if at < late}
        return self._lost | {0} if self._failed else self._lost

    @property
    def broken(self) -> bool:
        """Nothing more can be settled: node 0 or the store is out of reach."""
        return 0 in self.lost

    def next_round(self) -> Exchange:
        self._round += 1
        return functools.partial(self._exchange, self._round)

    def gather(self, name: str) -> threading.Event:
        """Set once every node has called this in this round, which some may never do."""
        gathered, round = threading.Event(), self._round

        def wait() -> None:
            with contextlib.suppress(RuntimeError):  # nobody is left to wait for
                self._exchange(round, name, None, len)
            gathered.set()

        threads.start("gather", wait)
        return gathered

    def _key(self, topic: str) -> str:
        # A notice outlasts the workers that it came for.
        return f"reprieve/{topic}" + ("" if topic == "notice" else f"/{self._round}")

    def post(self, topic: str, news: Any) -> None:
        """Tell all nodes, unless one has already spoken on this topic."""
        if self.heard(topic) is None:
            self._heard[self._key(topic)] = news
            self._outbox.put((self._key(topic), json.dumps(news)))

    def heard(self, topic: str) -> Any:
        return self._heard.get(self._key(topic))

    def report(self, status: Any) -> None:
        self.status = status
        if self.nodes == 1:
            self.digest = self._summarise([status])

    def _serve(self) -> None:
        beats, next_beat = itertools.count(), 0.0
        try:
            while not self._closed:
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + _BEAT_S
                    self._beat(next(beats))
                for key in map(self._key, _TOPICS):
                    if key not in self._heard and (news := self._peek(key)) is not None:
                        self._heard[key] = news
                        self._wake()
                with contextlib.suppress(queue.Empty):
                    if letter := self._outbox.get(timeout=_POLL_S):
                        self._store.compare_set(letter[0], "", letter[1])
        except RuntimeError:
            self._failed = True
            self._wake()

    def _peek(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _beat(self, count: int) -> None:
        self._store.set(f"reprieve/beat/{self.node}", json.dumps([count, self.status]))
        if self.node == 0:
            beats = self._collect("beat", set(self._beats))
            self.digest = self._summarise([status for _, status in beats.values() if status])
            self._store.set("reprieve/digest", json.dumps([count, self.digest, sorted(self.lost)]))
        elif found := self._peek("reprieve/digest"):
            beats, self.digest = {0: found}, found[1]
            self._lost |= set(found[2])
        else:
            beats = {}
        for node, (beat, *_) in beats.items():
            if beat != self._beats[node][0]:
                self._beats[node] = beat, self._clock.now

    def _collect(self, name: str, nodes: set[int]) -> dict[int, Any]:
        """From those of `nodes` that have written. Reading a key that is absent would block."""
        keys = {node: f"reprieve/{name}/{node}" for node in sorted(nodes)}
        if not self._store.check(list(keys.values())):
            keys = {node: key for node, key in keys.items() if self._store.check([key])}
        values = self._store.multi_get(list(keys.values())) if keys else []
        return dict(zip(keys, map(json.loads, values), strict=True))

    def _exchange(
        self, round: int, name: str, value: Any, decide: Callable[[list[Any]], Any]
    ) -> Any:
        """Every node that is not lost gives a value, and gets what node 0 decides from them.

        It blocks. Whoever waits for it must give up once the link is broken.
        """
        if self.nodes == 1:
            return json.loads(json.dumps(decide([json.loads(json.dumps(value))])))
        name, pause = f"round/{round}/{name}", 0.005
        self._store.set(f"reprieve/{name}/{self.node}", json.dumps(value))
        found: dict[int, Any] = {}
        while not self._closed and round == self._round:
            if self.node == 0:
                if missing := set(range(self.nodes)) - self.lost - set(found):
                    found |= self._collect(name, missing)
                if not missing - set(found):
                    decision = decide([found[node] for node in sorted(found)])
                    self._store.set(f"reprieve/{name}", json.dumps([decision]))
            if answer := self._peek(f"reprieve/{name}"):
                return answer[0]
            time.sleep(pause := min(pause * 1.5, _POLL_S))
        return None

    def close(self) -> None:
        self._closed = True
        self._outbox.put(None)

    def take_leave(self) -> None:
        """This process may host the store, so it stays until the others are done with it."""
        while self.nodes > 1 and not self._closed:
            self._store.set(f"reprieve/gone/{self.node}", "1")
            staying = set(range(self.nodes)) - self.lost
            if self._store.check([f"reprieve/gone/{node}" for node in staying]):
                return
            time.sleep(0.05)
