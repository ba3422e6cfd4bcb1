"""Control traffic between the ranks of one attempt. It never uses the training process group.

Two things are offered. `together` is a step that all training threads take, with one outcome for
all. `post` is news that reaches a lookout thread on every rank, whatever its training thread does.
"""

from __future__ import annotations

import contextlib
import copy
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from reprieve.errors import ReprieveError, describe
from reprieve.runtime.kvstore import Store, StoreLost
from reprieve.util import threads

T = TypeVar("T")

# A rank whose lookout is silent for this long is dead or frozen.
ROLL_CALL_S = 60.0
_HURRIED_ROLL_CALL_S = 3.0
# A rank that answers the roll call may be evaluating, or writing to a slow disk.
LONGEST_WAIT_S = 3600.0
# TCPStore refuses a value of more than 8 MB.
_CHUNK = 4_000_000


class PeerLost(ReprieveError):
    """Another rank has left, so nothing more can be done together."""


class Stalled(ReprieveError):
    """Not every rank came. All ranks, late ones too, give the step up alike."""


class Peers:
    """`store` serves calls that return at once. `waiting` is for the lookout alone."""

    def __init__(self, store: Store, waiting: Store, *, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.session = ""
        self.lost: str | None = None
        self._store, self._waiting = store, waiting
        self.turn = 0
        self._lookout: threading.Thread | None = None
        self._main, self._lane, self._hurried = self, "turn", False

    def lane(self, name: str) -> Peers:
        """The same ranks, with a sequence of `together` steps for other threads to take."""
        lane = copy.copy(self)
        lane._lane, lane.turn = name, 0
        return lane

    def hurry(self) -> None:
        """A rank may well have died, so find that out in seconds."""
        self._hurried = True

    def give_up(self, why: str) -> None:
        self.lost = self.lost or why

    @property
    def prefix(self) -> str:
        return f"reprieve/{self.session}"

    def meet(self) -> None:
        """Agree on a fresh prefix, so that keys of earlier attempts on this store mean nothing.

        Each rank draws a ticket that no earlier process can have had. Rank 0 answers by ticket.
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

    def listen(self, hear: Callable[[dict[str, Any]], None]) -> None:
        """Start the lookout. It passes on what is posted, and {"kind": "left"} for a lost store."""

        def look_out() -> None:
            number = 0
            try:
                while True:
                    number += 1
                    news = json.loads(
                        self._waiting.wait(f"{self.prefix}/news/{number}", None) or ""
                    )
                    if news["kind"] == "bye":
                        return
                    if news["kind"] == "roll call":
                        self._waiting.add(news["key"], 1)
                    else:
                        hear(news)
            except StoreLost as error:
                hear({"kind": "left", "why": str(error)})

        self._lookout = threads.start("lookout", look_out)

    def post(self, news: dict[str, Any], *, once: str) -> bool:
        """Tell every rank, unless some rank has already posted under the name `once`.

        When all ranks have the same news, each hears it once, not once per rank.
        """
        if not self.is_first(once):
            return False
        number = self._store.add(f"{self.prefix}/news", 1)
        self._store.put(f"{self.prefix}/news/{number}", json.dumps(news))
        return True

    def is_first(self, name: str) -> bool:
        """True for one caller in the whole job."""
        return self._store.add(f"{self.prefix}/once/{name}", 1) == 1

    def together(
        self,
        work: Callable[[], Any],
        decide: Callable[[list[Any]], T],
        *,
        if_slow: Callable[[], object] | None = None,
        passing: type[ReprieveError] | None = None,
    ) -> T:
        """Run `work` on every rank, and `decide` on rank 0 with all their results.

        Every rank returns the decision, or every rank raises. Both travel as JSON. `if_slow` is
        called once this rank has waited a second for the others. An error of the class `passing`
        reaches every rank as itself.
        """
        self.turn += 1
        key = f"{self.prefix}/{self._lane}/{self.turn}"
        failure: Exception | None = None
        try:
            report = json.dumps({"value": work()})
        except Exception as error:
            kind = "passed" if isinstance(error, passing or ()) else "error"
            failure, report = error, json.dumps({kind: describe(error)})
        chunks = [report[start : start + _CHUNK] for start in range(0, len(report), _CHUNK)]
        for index, chunk in enumerate(chunks):
            self._store.put(f"{key}/{self.rank}/{index}", chunk)
        self._store.put(f"{key}/{self.rank}", str(len(chunks)))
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

    def share(self, decide: Callable[[], T]) -> T:
        """Wait for all ranks, then give each of them what `decide` returns on rank 0."""
        return self.together(lambda: None, lambda _: decide())

    def _await(self, key: str, if_slow: Callable[[], object] | None) -> str | None:
        """The answer, or None on rank 0 once every rank has reported."""
        period, called_at = 0, 0.0
        for waited in self._polls():
            # Read first: a rank may leave right after the answer is written.
            lost = self._main.lost or self.lost
            if answer := self._store.peek(f"{key}/answer"):
                return answer
            if self.rank == 0 and self._store.add(f"{key}/count", 0) == self.world_size:
                return None
            if lost:
                raise PeerLost(lost)
            if if_slow is not None and waited > 1:
                if_slow()
                if_slow = None
            patience = _HURRIED_ROLL_CALL_S if self._hurried else ROLL_CALL_S
            if waited > called_at + (1 if self._hurried and not period else patience):
                why = None
                if period and self._store.add(f"{key}/roll/{period}", 0) < self.world_size:
                    why = f"a rank has not answered for {patience:g} s; it is dead or frozen"
                elif waited > LONGEST_WAIT_S:
                    why = f"not every rank came within {LONGEST_WAIT_S:g} s"
                if why:
                    return self._store.claim(f"{key}/answer", json.dumps({"stalled": why}))
                period += 1
                roll = f"{key}/roll/{period}"
                self.post({"kind": "roll call", "key": roll}, once=roll)
                called_at = waited
        raise AssertionError("unreachable")

    def _collect(self, key: str) -> list[Any]:
        heads = [f"{key}/{rank}" for rank in range(self.world_size)]
        reports = []
        for head, count in zip(heads, self._store.fetch(heads), strict=True):
            keys = [f"{head}/{index}" for index in range(int(count))]
            reports.append(json.loads("".join(self._store.fetch(keys))))
            for used in (head, *keys):
                self._store.delete(used)
        # Everyone is here, so everyone has read the answer before.
        for name in ("count", "answer"):
            self._store.delete(f"{self.prefix}/{self._lane}/{self.turn - 1}/{name}")
        for rank, report in enumerate(reports):
            if "error" in report:
                alike = all(other == report for other in reports)
                raise ReprieveError(("" if alike else f"rank {rank}: ") + report["error"])
        return reports

    def give_verdict(self, requeued: bool) -> None:
        self._store.put(f"{self.prefix}/requeued", json.dumps(requeued))

    def await_verdict(self, seconds: float) -> bool | None:
        """Whether the job was requeued, or None if nobody says so in time."""
        for waited in self._polls():
            if verdict := self._store.peek(f"{self.prefix}/requeued"):
                return bool(json.loads(verdict))
            if waited > seconds:
                break
        return None

    def _polls(self) -> Iterator[float]:
        """Pause for longer and longer, and yield the time waited, less any spent suspended.

        Polling, because a blocked wait cannot be interrupted when a peer leaves.
        """
        pause, waited = 0.0002, 0.0
        while True:
            yield waited
            began = time.monotonic()
            time.sleep(pause)
            waited += min(time.monotonic() - began, pause + 1)
            pause = min(pause * 1.3, max(0.02, self.world_size / 20_000))

    def close(self, linger_s: float) -> None:
        """Stop the lookout. Rank 0 may be hosting the store, so it waits for the others to go."""
        if self._lookout is None:
            return
        with contextlib.suppress(StoreLost):
            self.post({"kind": "bye"}, once="bye")
            self._lookout.join(linger_s)
            self._store.add(f"{self.prefix}/gone", 1)
            for waited in self._polls() if self.rank == 0 else ():
                if (
                    waited > linger_s
                    or self._store.add(f"{self.prefix}/gone", 0) == self.world_size
                ):
                    break
        self._lookout.join(linger_s)
