"""The contract of an `Agreement`. Every rank runs the same scenes, on a thread or in a process."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import json
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

from reprieve.errors import SettingError, describe
from reprieve.hooks import Agreement
from reprieve.job import Job
from reprieve.notice import Notice
from reprieve.runtime.kvstore import MemoryStore, Store, StoreLost
from reprieve.testing import calls
from reprieve.util import threads

_SAVE, _OTHER = Notice("a save", stop=False), Notice("another save", stop=False)
_STOP = Notice("a stop", grace=12.5, requeue=False)
# How far a rank runs ahead, and for how long: an agreement may hold it until the others come.
_LEAD, _LEAD_S = 3, 0.2

_REMEDIES = {
    "members": "return an object with request(), reach() and close(), on every rank",
    "quiet": "return None from reach() unless a rank of this attempt has made a request",
    "same point": "settle on a point that no rank has passed, and hold the ranks until they know",
    "delivery": "keep each request, of any rank, until reach() has returned it",
    "intact": "return the Notice that was requested, with all its fields",
    "once": "forget a notice when reach() has returned it",
    "request": "only record the notice there, from any thread, and take no lock that reach() holds",
    "reach": "let it return once every rank has come to that point",
    "close": "let it return whatever the other ranks are doing",
}


def check_agreement(
    make: Callable[[Job], Agreement | None],
    *,
    world_size: int | None = None,
    patience_s: float = 10.0,
) -> None:
    """Raise `AssertionError` unless what `make(job)` returns behaves as an `Agreement` must.

    In a process group, call it on every rank. Without one, the ranks are `world_size` threads, by
    default three. `make` is called on each rank for each of several attempts, which differ in
    `job.job_id`. No call, and no notice, may take more than `patience_s`.
    """
    calls.require_factory(make, "reach", "check_agreement(plugin.reprieve_agreement)")
    calls.require_seconds("patience_s", patience_s)
    if world_size is not None:
        calls.require_count("world_size", world_size, 1)
    if group := _process_group():
        rank, size, connection = group
        if world_size not in (None, size):
            raise SettingError(
                f"world_size={world_size} cannot be used: the process group has {size} ranks; "
                "leave it out"
            )
        _Rank(make, connection, rank, size, patience_s).check()
        return
    store, size = MemoryStore(), world_size or 3
    ranks = [_Rank(make, store, rank, size, patience_s) for rank in range(size)]
    threads.each(_Rank.check, ranks, size)


def _process_group() -> tuple[int, int, Store] | None:
    if "torch.distributed" not in sys.modules:
        return None
    from reprieve.pytorch import distributed

    rank, size = distributed.ranks()
    return (rank, size, distributed.connector()()) if size > 1 else None


class _Rank:
    """The check's own talk goes through `store`, and so never depends on what is being checked."""

    _agreement: Agreement

    def __init__(
        self, make: Callable[[Job], Any], store: Store, rank: int, size: int, patience_s: float
    ) -> None:
        self._make, self._store, self._patience_s = make, store, patience_s
        self._rank, self._size, self._last = rank, size, size - 1
        self._prefix = f"reprieve/check/{store.add(f'reprieve/checks/{rank}', 1)}"
        self._meetings = 0
        self._training, self._source = calls.Caller(), calls.Caller()
        self._answers: list[object] = []  # what `reach` has returned in this attempt
        self._asked: list[Notice] = []  # by any rank
        self._compared = 0

    def check(self) -> None:
        try:
            self._scenes()
        finally:
            self._training.close()
            self._source.close()
            self._leave()

    def _scenes(self) -> None:
        with self._attempt():
            self._pass(5)
            for asker in range(self._size):
                self._request(Notice(f"a save for rank {asker}", stop=False), asker)
                self._await(self._asked[-1])
                self._pass(3)
            self._request(_SAVE, 0)  # left pending: the next attempt must not find it
        with self._attempt():
            self._pass(3)
            for notice, leader, asker in ((_SAVE, 0, self._last), (_OTHER, self._last, 0)):
                with self._ahead(leader):
                    self._request(notice, asker)
                self._await(notice)
            with self._ahead(0):
                self._request(_STOP, *range(self._size))
            self._await(_STOP)
        with self._attempt():  # before the first safe point, a stop between two saves
            self._request(_SAVE, 0)
            self._request(_STOP, *range(self._size))
            self._request(_OTHER, *range(self._size))
            self._await(_STOP)
        with self._attempt():  # the other ranks hear of a stop later
            self._pass(2)
            self._request(_STOP, self._last)
            self._pass(1)
            self._request(_STOP, *range(self._last))
            self._await(_STOP)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        name = self._meet(secrets.token_hex(6))[0]
        job = Job(job_id=name, rank=self._rank, local_rank=self._rank, world_size=self._size)
        made = self._call("members", "make(job)", lambda: self._make(job))
        for member in ("request", "reach", "close"):
            if not callable(getattr(made, member, None)):
                self._fail("members", f"make(job) returned {made!r}, which has no {member}()")
        self._agreement, self._answers, self._asked, self._compared = made, [], [], 0
        try:
            self._meet()
            yield
            # One by one, so that the first has peers that go on, and the last has none.
            for rank in reversed(range(self._size)):
                if rank == self._rank:
                    closing, made = made, None
                    self._call("close", "close()", closing.close, self._source)
                self._meet()
        finally:
            if made is not None:
                threads.within(_LEAD_S, made.close)

    def _call(
        self, rule: str, what: str, work: Callable[[], Any], caller: calls.Caller | None = None
    ) -> Any:
        return self._result(rule, what, (caller or self._training).submit(work))

    def _result(self, rule: str, what: str, future: Future[Any]) -> Any:
        give_up = time.monotonic() + self._patience_s
        while not concurrent.futures.wait([future], 0.02).done:
            self._raise_any_failure()
            if time.monotonic() > give_up:
                self._fail(rule, f"{what} has not returned within {self._patience_s:g} s")
        if error := future.exception():
            self._fail(rule, f"{what} raised {describe(error)}", error)
        return future.result()

    def _request(self, notice: Notice, *askers: int) -> None:
        """One at a time, and while the other ranks do nothing."""
        for asker in askers:
            self._asked.append(notice)
            if asker == self._rank:
                request = functools.partial(self._agreement.request, notice)
                self._call("request", "request()", request, self._source)
            self._meet()

    def _train(self, count: int) -> Future[None]:
        def train() -> None:
            for _ in range(count):
                if _STOP not in self._answers:  # a rank that has stopped passes no more
                    self._answers.append(self._agreement.reach(len(self._answers) + 1))

        return self._training.submit(train)

    def _pass(self, count: int) -> None:
        self._compare(self._train(count))

    @contextlib.contextmanager
    def _ahead(self, leader: int) -> Iterator[None]:
        """During the block `leader` is ahead, or else is inside `reach`, waiting for the others."""
        training = self._train(_LEAD) if leader == self._rank else None
        concurrent.futures.wait([training] if training else [], _LEAD_S)
        self._meet()
        yield
        self._compare(training or self._train(_LEAD))

    def _compare(self, training: Future[None]) -> None:
        self._result("reach", "reach()", training)
        start, self._compared = self._compared, len(self._answers)
        own = self._answers[start:]
        answers = self._meet([repr(answer) for answer in own])
        for rank, theirs in enumerate(answers):
            for point, (first, other) in enumerate(zip(answers[0], theirs, strict=False), 1):
                if first != other:
                    said = f"{first} on rank 0 and {other} on rank {rank}"
                    self._fail("same point", f"reach({start + point}) returned {said}", alone=False)
        for point, answer in enumerate(own, start + 1):
            said = f"reach({point}) returned {answer!r}"
            if answer is None:
                continue
            if not self._asked:
                self._fail("quiet", f"{said}, and nothing had been requested")
            if not isinstance(answer, Notice) or answer not in self._asked:
                self._fail("intact", f"{said}, and the request was {self._asked[-1]!r}")
            if self._answers.count(answer) > self._asked.count(answer):
                self._fail("once", f"{said} again")

    def _await(self, notice: Notice) -> None:
        began = time.monotonic()
        while notice not in self._answers:
            waited = time.monotonic() - began
            if any(self._meet(waited > self._patience_s)):
                problem = f"{notice!r} has not come from reach() within {self._patience_s:g} s"
                self._fail("delivery", problem, alone=False)
            time.sleep(min(waited / 10, 0.05))
            self._pass(2)

    def _polls(self, seconds: float) -> Iterator[None]:
        """A blocked wait could not be ended by another rank's failure."""
        began = time.monotonic()
        while (waited := time.monotonic() - began) < seconds:
            yield
            time.sleep(min(0.0005 + waited / 10, 0.02))

    def _meet(self, value: object = None) -> list[Any]:
        """Wait for all ranks, and return the value of each."""
        self._meetings += 1
        store, key = self._store, f"{self._prefix}/{self._meetings}"
        store.put(f"{key}/{self._rank}", json.dumps(value))
        store.add(key, 1)
        # A rank that is stuck in the agreement says so itself, well before this runs out.
        for _ in self._polls(2 * self._patience_s + 5):
            self._raise_any_failure()
            if store.add(key, 0) == self._size:
                keys = [f"{key}/{rank}" for rank in range(self._size)]
                return [json.loads(text) for text in store.fetch(keys)]
        raise AssertionError("not every rank came; call check_agreement on all ranks of the group")

    def _fail(
        self, rule: str, problem: str, cause: BaseException | None = None, *, alone: bool = True
    ) -> NoReturn:
        """The first failure on any rank is that of all."""
        where = f"on rank {self._rank}, " if alone else ""
        message = str(calls.broken(rule, where + problem, _REMEDIES[rule]))
        raise AssertionError(self._store.claim(f"{self._prefix}/failure", message)) from cause

    def _raise_any_failure(self) -> None:
        if message := self._store.peek(f"{self._prefix}/failure"):
            raise AssertionError(message)

    def _leave(self) -> None:
        """Rank 0 may be hosting the store, so it goes last."""
        with contextlib.suppress(StoreLost):
            self._store.add(f"{self._prefix}/gone", 1)
            for _ in self._polls(self._patience_s) if self._rank == 0 else ():
                if self._store.add(f"{self._prefix}/gone", 0) == self._size:
                    break
