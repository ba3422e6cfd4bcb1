"""Tests that an `Agreement` keeps its contract.

Every rank runs the same scenarios, on a thread or in a process of its own. The ranks keep in step
through a store, so the check never depends on the agreement that it is checking. The first failure
on any rank is put into that store, and every rank raises it.
"""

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

_SAVE = Notice("a save", stop=False)
_OTHER_SAVE = Notice("another save", stop=False)
_STOP = Notice("a stop", grace=12.5, requeue=False)

# One rank tries to run this many safe points ahead. It gets only a short time for that, since an
# agreement may hold it back until the other ranks come.
_LEAD_POINTS = 3
_LEAD_S = 0.2
_CLOSE_AFTER_FAILURE_S = 0.2

_REMEDIES = {
    "members": "return an object with request(), reach() and close(), on every rank",
    "quiet": "return None from reach() unless a rank of this attempt has made a request",
    "same point": "choose a point that no rank has passed, and hold each rank until it knows which",
    "delivery": "keep each request, of any rank, until reach() has returned it",
    "intact": "return the Notice that was requested, with all its fields",
    "once": "forget a notice when reach() has returned it",
    "request": "let request() only record the notice, from any thread, and take no lock that "
    "reach() holds",
    "reach": "let reach() return once every rank has come to that point",
    "close": "let close() return whatever the other ranks are doing",
}


def check_agreement(
    make: Callable[[Job], Agreement | None],
    *,
    world_size: int | None = None,
    patience_s: float = 10.0,
) -> None:
    """Raise `AssertionError` unless what `make(job)` returns behaves as an `Agreement` must.

    In a process group, call this on every rank. Without one, the ranks are `world_size` threads, by
    default three. `make` is called on each rank for each of several attempts, which differ in
    `job.job_id`. No call to the agreement, and no delivery of a notice, may take more than
    `patience_s`.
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
        _Check(make, _Coordinator(connection, rank, size, patience_s)).run()
        return
    store, size = MemoryStore(), world_size or 3
    checks = [_Check(make, _Coordinator(store, rank, size, patience_s)) for rank in range(size)]
    threads.each(_Check.run, checks, size)


def _process_group() -> tuple[int, int, Store] | None:
    """Return the rank, the world size and the store of a group of several ranks, if one exists."""
    if "torch.distributed" not in sys.modules:
        return None
    from reprieve.pytorch import distributed

    rank, size = distributed.ranks()
    if size == 1:
        return None
    connect = distributed.connector()
    return rank, size, connect()


def _polls(seconds: float) -> Iterator[None]:
    """Yield again and again for `seconds`, with pauses that grow."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        yield
        time.sleep(min(0.0005 + waited / 10, 0.02))


class _Coordinator:
    """Keeps one rank's check in step with the others, and shares the first failure.

    Every wait polls, because a blocking wait could not be ended by another rank's failure.
    """

    def __init__(self, store: Store, rank: int, world_size: int, patience_s: float) -> None:
        self.rank = rank
        self.world_size = world_size
        self.patience_s = patience_s
        self._store = store
        # Each rank counts its own checks, so that each check on one store has keys of its own.
        self._prefix = f"reprieve/check/{store.add(f'reprieve/checks/{rank}', 1)}"
        self._rounds = 0

    def all_gather(self, value: object) -> list[Any]:
        """Wait for all ranks, and return the value of each."""
        self._rounds += 1
        store, key = self._store, f"{self._prefix}/{self._rounds}"
        store.put(f"{key}/{self.rank}", json.dumps(value))
        store.add(key, 1)
        # A rank that is stuck in the agreement reports that itself, well before this time is up.
        for _ in _polls(2 * self.patience_s + 5):
            self._raise_any_failure()
            if store.add(key, 0) == self.world_size:
                keys = [f"{key}/{rank}" for rank in range(self.world_size)]
                return [json.loads(text) for text in store.fetch(keys)]
        raise AssertionError("not every rank came; call check_agreement on all ranks of the group")

    def barrier(self) -> None:
        self.all_gather(None)

    def result_of(self, future: Future[Any], rule: str, call: str) -> Any:
        """Return the result of `call`. If it raises or takes too long, `rule` is broken."""
        give_up_at = time.monotonic() + self.patience_s
        while not concurrent.futures.wait([future], 0.02).done:
            self._raise_any_failure()
            if time.monotonic() > give_up_at:
                self.fail_here(rule, f"{call} has not returned within {self.patience_s:g} s")
        if error := future.exception():
            self.fail_here(rule, f"{call} raised {describe(error)}", error)
        return future.result()

    def fail_here(self, rule: str, problem: str, cause: BaseException | None = None) -> NoReturn:
        """Fail with a problem that only this rank has seen."""
        self.fail(rule, f"on rank {self.rank}, {problem}", cause)

    def fail(self, rule: str, problem: str, cause: BaseException | None = None) -> NoReturn:
        """Raise this failure, or the one that another rank has reported first."""
        message = str(calls.broken_rule(rule, problem, _REMEDIES[rule]))
        raise AssertionError(self._store.claim(f"{self._prefix}/failure", message)) from cause

    def _raise_any_failure(self) -> None:
        if message := self._store.peek(f"{self._prefix}/failure"):
            raise AssertionError(message)

    def leave(self) -> None:
        """End this rank's part. Rank 0 leaves last, since it may be hosting the store."""
        with contextlib.suppress(StoreLost):
            self._store.add(f"{self._prefix}/gone", 1)
            if self.rank != 0:
                return
            for _ in _polls(self.patience_s):
                if self._store.add(f"{self._prefix}/gone", 0) == self.world_size:
                    return


class _Check:
    """One rank's part of the check. All ranks call the same methods in the same order."""

    _agreement: Agreement  # Each attempt makes its own.

    def __init__(self, make: Callable[[Job], Any], ranks: _Coordinator) -> None:
        self._make = make
        self._ranks = ranks
        self._all_ranks = range(ranks.world_size)
        self._last_rank = ranks.world_size - 1
        # As under a guard, `reach` is called on one thread and `request` on another.
        self._training_thread = calls.DaemonExecutor()
        self._notice_thread = calls.DaemonExecutor()
        # These three describe the present attempt.
        self._requested: list[Notice] = []  # What any rank has passed to `request`.
        self._answers: list[object] = []  # What this rank's `reach` has returned at each point.
        self._points_compared = 0

    def run(self) -> None:
        try:
            for scenario in (
                self._each_rank_requests_a_save,
                self._requests_come_while_one_rank_is_ahead,
                self._a_stop_comes_between_two_saves,
                self._one_rank_hears_of_a_stop_first,
            ):
                with self._attempt():
                    scenario()
        finally:
            self._training_thread.close()
            self._notice_thread.close()
            self._ranks.leave()

    def _each_rank_requests_a_save(self) -> None:
        self._pass_points(5)
        for rank in self._all_ranks:
            notice = Notice(f"a save for rank {rank}", stop=False)
            self._request(notice, rank)
            self._pass_points_until(notice)
            self._pass_points(3)
        # This request is left pending. The next attempt must not find it.
        self._request(_SAVE, 0)

    def _requests_come_while_one_rank_is_ahead(self) -> None:
        self._pass_points(3)
        with self._running_ahead(0):
            self._request(_SAVE, self._last_rank)
        self._pass_points_until(_SAVE)
        with self._running_ahead(self._last_rank):
            self._request(_OTHER_SAVE, 0)
        self._pass_points_until(_OTHER_SAVE)
        with self._running_ahead(0):
            self._request(_STOP, *self._all_ranks)
        self._pass_points_until(_STOP)

    def _a_stop_comes_between_two_saves(self) -> None:
        # All three come before the first safe point.
        self._request(_SAVE, 0)
        self._request(_STOP, *self._all_ranks)
        self._request(_OTHER_SAVE, *self._all_ranks)
        self._pass_points_until(_STOP)

    def _one_rank_hears_of_a_stop_first(self) -> None:
        self._pass_points(2)
        self._request(_STOP, self._last_rank)
        self._pass_points(1)
        self._request(_STOP, *range(self._last_rank))
        self._pass_points_until(_STOP)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """Make a new agreement for the block, and close it afterwards."""
        ranks = self._ranks
        self._agreement = agreement = self._make_agreement()
        self._requested = []
        self._answers = []
        self._points_compared = 0
        has_called_close = False
        try:
            ranks.barrier()
            yield
            # The ranks close one by one. So the first closes while all others are still open, and
            # the last when all others are gone.
            for rank in reversed(self._all_ranks):
                if rank == ranks.rank:
                    has_called_close = True
                    ranks.result_of(self._notice_thread.submit(agreement.close), "close", "close()")
                ranks.barrier()
        finally:
            if not has_called_close:
                # The check has failed already, and a further error would only distract from that.
                threads.within(_CLOSE_AFTER_FAILURE_S, agreement.close, ignore=(Exception,))

    def _make_agreement(self) -> Any:
        ranks = self._ranks
        job_id = ranks.all_gather(secrets.token_hex(6))[0]
        job = Job(
            job_id=job_id, rank=ranks.rank, local_rank=ranks.rank, world_size=ranks.world_size
        )
        making = self._training_thread.submit(lambda: self._make(job))
        agreement = ranks.result_of(making, "members", "make(job)")
        for method in ("request", "reach", "close"):
            if not callable(getattr(agreement, method, None)):
                problem = f"make(job) returned {agreement!r}, which has no {method}()"
                ranks.fail_here("members", problem)
        return agreement

    def _request(self, notice: Notice, *requesters: int) -> None:
        """Have each of these ranks request `notice`, one at a time, while the other ranks wait."""
        for requester in requesters:
            self._requested.append(notice)
            if requester == self._ranks.rank:
                request = functools.partial(self._agreement.request, notice)
                self._ranks.result_of(self._notice_thread.submit(request), "request", "request()")
            self._ranks.barrier()

    def _start_passing(self, count: int) -> Future[None]:
        """Have the training thread pass `count` safe points, and do not wait for it."""

        def pass_points() -> None:
            for _ in range(count):
                if _STOP in self._answers:
                    return  # A rank that has stopped comes to no further safe point.
                point = len(self._answers) + 1
                self._answers.append(self._agreement.reach(point))

        return self._training_thread.submit(pass_points)

    def _pass_points(self, count: int) -> None:
        self._check_answers(self._start_passing(count))

    def _pass_points_until(self, notice: Notice) -> None:
        """Pass safe points until `reach` has returned `notice`."""
        began, patience_s = time.monotonic(), self._ranks.patience_s
        while notice not in self._answers:
            waited = time.monotonic() - began
            # The ranks decide together, or some would go on and wait for one that has given up.
            if any(self._ranks.all_gather(waited > patience_s)):
                problem = f"{notice!r} has not come from reach() within {patience_s:g} s"
                self._ranks.fail("delivery", problem)
            time.sleep(min(waited / 10, 0.05))
            self._pass_points(2)

    @contextlib.contextmanager
    def _running_ahead(self, leader: int) -> Iterator[None]:
        """During the block, `leader` is ahead, or is waiting for the other ranks inside `reach`."""
        passing = None
        if leader == self._ranks.rank:
            passing = self._start_passing(_LEAD_POINTS)
            concurrent.futures.wait([passing], _LEAD_S)
        self._ranks.barrier()
        yield
        self._check_answers(passing or self._start_passing(_LEAD_POINTS))

    def _check_answers(self, passing: Future[None]) -> None:
        """Wait for the training thread, and check what `reach` has returned since the last time."""
        self._ranks.result_of(passing, "reach", "reach()")
        first_point = self._points_compared + 1
        answers = self._answers[self._points_compared :]
        self._points_compared = len(self._answers)
        self._check_same_on_all_ranks(answers, first_point)
        for point, answer in enumerate(answers, first_point):
            if answer is not None:
                self._check_was_requested(answer, point)

    def _check_same_on_all_ranks(self, answers: list[object], first_point: int) -> None:
        by_rank = self._ranks.all_gather([repr(answer) for answer in answers])
        for rank, answers_of_rank in enumerate(by_rank):
            pairs = zip(by_rank[0], answers_of_rank, strict=False)
            for point, (expected, actual) in enumerate(pairs, first_point):
                if expected != actual:
                    both = f"{expected} on rank 0 and {actual} on rank {rank}"
                    self._ranks.fail("same point", f"reach({point}) returned {both}")

    def _check_was_requested(self, answer: object, point: int) -> None:
        fail, returned = self._ranks.fail_here, f"reach({point}) returned {answer!r}"
        if not self._requested:
            fail("quiet", f"{returned}, and nothing had been requested")
        if not isinstance(answer, Notice) or answer not in self._requested:
            fail("intact", f"{returned}, and the request was {self._requested[-1]!r}")
        if self._answers.count(answer) > self._requested.count(answer):
            fail("once", f"{returned} again")
