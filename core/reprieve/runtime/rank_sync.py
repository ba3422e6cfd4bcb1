"""Control traffic between the ranks of one attempt, through a key-value store.

It never uses the training's process group, which may be stuck in a collective. There are two ways
to talk. `gather_decide` is an exchange that all ranks make in the same order, and that has one
outcome for all. `post` sends a message to a listener thread on every rank, which gets it whatever
its training thread is doing.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import json
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from reprieve.errors import ReprieveError, describe
from reprieve.runtime.kvstore import Store, StoreLost
from reprieve.util import threads
from reprieve.util.clock import AwakeClock

T = TypeVar("T")

# While an exchange waits, it checks this often that every rank's listener still answers.
LIVENESS_CHECK_S = 60.0
_HURRIED_LIVENESS_CHECK_S = 3.0
# A rank that is alive may be evaluating, or writing to a slow disk, so it gets this long.
LONGEST_WAIT_S = 3600.0
# TCPStore refuses a value of more than 8 MB.
_CHUNK = 4_000_000


class PeerLost(ReprieveError):
    """Another rank has left, so nothing more can be done together."""


class Stalled(ReprieveError):
    """Not every rank came to an exchange. All ranks give it up, even those that come later."""


class RankSync:
    """`store` serves the calls that return at once, and `waiting` serves only the listener.

    `failure` returns why the attempt cannot go on, if it cannot. That ends every wait.
    """

    def __init__(
        self,
        store: Store,
        waiting: Store,
        *,
        rank: int,
        world_size: int,
        failure: Callable[[], str | None],
        pause: Callable[[float], None],
    ) -> None:
        self.rank, self.world_size = rank, world_size
        self.session = ""  # The attempt's random id, which all ranks have after `meet`.
        self.turn = 0  # How many exchanges this rank has begun on this channel.
        self._store, self._waiting = store, waiting
        self._attempt_failure, self._pause = failure, pause
        self._channel = "main"
        self._given_up: str | None = None
        self._hurried = False
        self._listener: threading.Thread | None = None
        self._scattered: list[str] = []  # The keys that rank 0 has written for the last exchange.

    def channel(self, name: str, *, outlasts_failure: bool = False) -> RankSync:
        """Return the same ranks with a separate sequence of exchanges, for another thread."""
        channel = copy.copy(self)
        channel._channel, channel.turn, channel._scattered = name, 0, []
        if outlasts_failure:
            channel._attempt_failure = lambda: None
        return channel

    def hurry(self) -> None:
        """From now on, find a dead rank within seconds, since one may well have died."""
        self._hurried = True

    def give_up(self, reason: str) -> None:
        """End every wait on this channel."""
        self._given_up = self._given_up or reason

    @property
    def failure(self) -> str | None:
        return self._attempt_failure() or self._given_up

    @property
    def prefix(self) -> str:
        return f"reprieve/{self.session}"

    def meet(self) -> None:
        """Agree on a new session, so that the keys of earlier attempts mean nothing.

        Each rank draws a ticket number that no earlier process can have had. Rank 0 writes the
        session under each ticket.
        """
        ticket = self._store.add("reprieve/tickets", 1)
        if self.rank == 0:
            self.session = secrets.token_hex(6)
            answered = max(0, ticket - self.world_size)
        for waited in self._polls():
            if waited > LONGEST_WAIT_S:
                raise Stalled("not every rank entered the guard; it must run on all of them")
            if self.rank == 0:
                newest = self._store.add("reprieve/tickets", 0)
                for other in range(answered + 1, newest + 1):
                    self._store.put(f"reprieve/welcome/{other}", self.session)
                answered = newest
                if self._store.add(f"{self.prefix}/joined", 0) == self.world_size - 1:
                    return
            elif session := self._store.peek(f"reprieve/welcome/{ticket}"):
                self.session = session
                self._store.add(f"{self.prefix}/joined", 1)
                return

    def listen(self, on_message: Callable[[dict[str, Any]], None]) -> None:
        """Start the listener. If the store is lost, it passes on a message of the kind "failed"."""

        def serve() -> None:
            try:
                for number in itertools.count(1):
                    text = self._waiting.wait(f"{self.prefix}/messages/{number}", None)
                    message = json.loads(text or "")
                    if message["kind"] == "close":
                        return
                    if message["kind"] == "liveness check":
                        self._waiting.add(message["key"], 1)
                    else:
                        on_message(message)
            except StoreLost as error:
                on_message({"kind": "failed", "why": str(error)})

        self._listener = threads.start("listener", serve)

    def post(self, message: dict[str, Any], *, once: str) -> bool:
        """Send `message` to every rank, unless some rank has already posted under the name `once`.

        So when all ranks have the same thing to say, each hears it once and not once per rank.
        """
        if not self.is_first(once):
            return False
        number = self._store.add(f"{self.prefix}/messages", 1)
        self._store.put(f"{self.prefix}/messages/{number}", json.dumps(message))
        return True

    def is_first(self, name: str) -> bool:
        """Return True for exactly one of the callers with this name, on all ranks."""
        return self._store.add(f"{self.prefix}/once/{name}", 1) == 1

    def gather_decide(
        self,
        work: Callable[[], Any],
        decide: Callable[[list[Any]], T],
        *,
        if_slow: Callable[[], object] | None = None,
        passing: type[ReprieveError] | None = None,
    ) -> T:
        """Run `work` on every rank, and `decide` on rank 0 with all their results.

        Every rank returns the decision, or every rank raises. Results travel as JSON. `if_slow` is
        called once this rank has waited a second for the others. An error of the class `passing`
        keeps its class on every rank. Any other becomes a `ReprieveError`.
        """
        self.turn += 1
        key = f"{self.prefix}/{self._channel}/{self.turn}"
        failure: Exception | None = None
        try:
            report = json.dumps({"value": work()})
        except Exception as error:
            kind = "passed" if isinstance(error, passing or ()) else "error"
            failure, report = error, json.dumps({kind: describe(error)})
        self._put(f"{key}/{self.rank}", report)
        self._store.add(f"{key}/count", 1)

        answer = self._await(key, if_slow)
        if answer is None:
            try:
                reports = self._collect(key)
                passed = next((report for report in reports if "passed" in report), None)
                decision = json.dumps(passed or {"value": decide([r["value"] for r in reports])})
            except Exception as error:
                failure, decision = failure or error, json.dumps({"error": describe(error)})
            answer = self._store.claim(f"{key}/answer", decision)
        outcome = json.loads(answer)
        if "stalled" in outcome:
            raise Stalled(outcome["stalled"])
        if "passed" in outcome and passing:
            raise passing(outcome["passed"])
        if "error" in outcome:
            if isinstance(failure, ReprieveError) and not isinstance(failure, passing or ()):
                raise failure
            raise ReprieveError(outcome["error"]) from failure
        value: T = outcome["value"]
        return value

    def gather_scatter(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Sequence[Any]]]
    ) -> list[Any]:
        """Do as `gather_decide` does, but `decide` returns a list of values for each rank.

        A rank reads only its own. An object that is in several lists is stored once.
        """
        key = f"{self.prefix}/{self._channel}/{self.turn + 1}/for"

        def hand_out(results: list[Any]) -> None:
            lists = decide(results)
            uses = collections.Counter(id(value) for values in lists for value in values)
            common: dict[int, str] = {}
            for rank, values in enumerate(lists):
                for value in values:
                    if uses[id(value)] > 1 and id(value) not in common:
                        common[id(value)] = f"{key}/several/{len(common)}"
                        self._scattered += self._put(common[id(value)], json.dumps(value))
                entries = [common.get(id(value), [value]) for value in values]
                self._scattered += self._put(f"{key}/{rank}", json.dumps(entries))

        self.gather_decide(work, hand_out)
        [entries], _ = self._get([f"{key}/{self.rank}"])
        common_values = iter(self._get([each for each in entries if isinstance(each, str)])[0])
        return [next(common_values) if isinstance(each, str) else each[0] for each in entries]

    def broadcast(self, decide: Callable[[], T]) -> T:
        """Wait for all ranks, then give each of them what `decide` returns on rank 0."""
        return self.gather_decide(lambda: None, lambda _: decide())

    def barrier(self) -> None:
        self.broadcast(lambda: None)

    def _await(self, key: str, if_slow: Callable[[], object] | None) -> str | None:
        """Wait for the answer. On rank 0, return None once every rank has reported."""
        checks, checked_at = 0, 0.0
        for waited in self._polls():
            # The failure is read first, since a rank may leave right after the answer is written.
            failure = self.failure
            if answer := self._store.peek(f"{key}/answer"):
                return answer
            if self.rank == 0 and self._store.add(f"{key}/count", 0) == self.world_size:
                return None
            if failure:
                raise PeerLost(failure)
            if if_slow is not None and waited > 1:
                if_slow()
                if_slow = None
            patience = _HURRIED_LIVENESS_CHECK_S if self._hurried else LIVENESS_CHECK_S
            if waited > checked_at + (1 if self._hurried and not checks else patience):
                why = None
                if checks and self._store.add(f"{key}/alive/{checks}", 0) < self.world_size:
                    why = f"a rank has not answered for {patience:g} s; it is dead or frozen"
                elif waited > LONGEST_WAIT_S:
                    why = f"not every rank came within {LONGEST_WAIT_S:g} s"
                if why:
                    return self._store.claim(f"{key}/answer", json.dumps({"stalled": why}))
                checks, checked_at = checks + 1, waited
                replies = f"{key}/alive/{checks}"
                self.post({"kind": "liveness check", "key": replies}, once=replies)
        raise AssertionError("unreachable")

    def _put(self, key: str, text: str) -> list[str]:
        """Store JSON of any length, and return the keys that it takes."""
        first, *others = (text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))
        for index, chunk in enumerate(others):
            self._store.put(f"{key}/{index}", chunk)
        self._store.put(key, f"{len(others)} {first}")
        return [key, *(f"{key}/{index}" for index in range(len(others)))]

    def _get(self, keys: list[str]) -> tuple[list[Any], list[str]]:
        """Return the values that `_put` has stored under `keys`, and all keys that they take."""
        values, used = [], list(keys)
        for key, head in zip(keys, self._store.fetch(keys) if keys else (), strict=True):
            count, _, text = head.partition(" ")
            if further := [f"{key}/{index}" for index in range(int(count))]:
                text += "".join(self._store.fetch(further))
                used += further
            values.append(json.loads(text))
        return values, used

    def _collect(self, key: str) -> list[Any]:
        reports, used = self._get([f"{key}/{rank}" for rank in range(self.world_size)])
        # All ranks have come to this exchange, so all have read the answer of the previous one.
        previous = f"{self.prefix}/{self._channel}/{self.turn - 1}"
        for each in (*used, *self._scattered, f"{previous}/count", f"{previous}/answer"):
            self._store.delete(each)
        self._scattered = []
        for rank, report in enumerate(reports):
            if "error" in report:
                alike = all(other == report for other in reports)
                raise ReprieveError(("" if alike else f"rank {rank}: ") + report["error"])
        return reports

    def publish_requeue(self, requeued: bool) -> None:
        self._store.put(f"{self.prefix}/requeued", json.dumps(requeued))

    def await_requeue(self, seconds: float) -> bool | None:
        """Return whether the job was requeued, or None if no rank publishes that in time."""
        for waited in self._polls():
            if answer := self._store.peek(f"{self.prefix}/requeued"):
                return bool(json.loads(answer))
            if waited > seconds:
                break
        return None

    def _polls(self) -> Iterator[float]:
        """Pause for longer and longer, and yield the seconds waited so far.

        Ranks poll because a blocking wait in the store cannot be interrupted when a rank leaves.
        """
        pause, clock = 0.0002, AwakeClock()
        while True:
            yield clock.now
            self._pause(pause)
            clock.tick()
            pause = min(pause * 1.3, max(0.02, self.world_size / 20_000))

    def close(self, patience: float) -> None:
        """Stop the listener. Rank 0 may be hosting the store, so it waits for the others to go."""
        if self._listener is None:
            return
        gone = f"{self.prefix}/gone"
        with contextlib.suppress(StoreLost):
            self.post({"kind": "close"}, once="close")
            self._listener.join(patience)
            self._store.add(gone, 1)
            if self.rank == 0:
                for waited in self._polls():
                    if waited > patience or self._store.add(gone, 0) == self.world_size:
                        break
        self._listener.join(patience)
