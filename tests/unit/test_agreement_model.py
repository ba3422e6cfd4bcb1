"""The real agreement code under seeded schedules.

Every store call is a point at which the schedule chooses who moves next. Only one thread runs at a
time, so a seed replays exactly. Time does not pass: a timeout is one more move that can be chosen.
"""

import importlib
import random
import sys
import threading

import pytest

from harness import ROOT, slow
from reprieve import Notice
from reprieve.runtime import agreement
from reprieve.runtime.agreement import StoreAgreement
from reprieve.runtime.kvstore import MemoryStore, StoreLost
from reprieve.util import threads

STOP, SAVE = Notice("stop"), Notice("save", stop=False)


class World:
    def __init__(self):
        self.store = MemoryStore()
        self.parked = []
        self.over = False
        self.local = threading.local()
        self._back = threading.Semaphore(0)
        self.failures = []

    def start(self, rank, work):
        def run():
            self.local.rank = rank
            try:
                work()
            except BaseException as error:
                self.failures.append(error)
            finally:
                self._back.release()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._await()
        return thread

    def park(self, key=None, may_time_out=False):
        if not self.over:
            go = threading.Semaphore(0)
            self.parked.append((self.local.rank, key, may_time_out, go))
            self._back.release()
            go.acquire()
        if self.over:
            raise StoreLost("over")

    def resume(self, entry):
        self.parked.remove(entry)
        entry[-1].release()
        self._await()

    def _await(self):
        assert self._back.acquire(timeout=60)

    def __getattr__(self, name):
        def call(*arguments):
            self.park()
            return getattr(self.store, name)(*arguments)

        return call

    def wait(self, key, timeout):
        self.park(key, timeout is not None)
        return self.store.peek(key)


def explore(seed, monkeypatch, kind=StoreAgreement):
    """Returns how the schedule ended: "stopped", "bounded" or "running"."""
    rng, world = random.Random(seed), World()
    size = rng.randint(1, 5)
    ranks = []
    for rank in range(size):
        monkeypatch.setattr(threads, "start", lambda _, work, rank=rank: world.start(rank, work))
        ranks.append(kind(world, world, prefix="p", rank=rank, world_size=size, patience_s=1e-9))
    speeds = [rng.choice([0.1, 1, 5]) for _ in ranks]
    lead = rng.choice([1, 3, 1000])  # how far collectives let a rank run ahead
    notices = [
        (rng.randrange(size), rng.choice([STOP, SAVE, SAVE])) for _ in range(rng.randint(1, 5))
    ]
    deaths = [rng.randrange(size)] * (rng.random() < 0.3)
    impatient = rng.random() < 0.3
    passed, acted, alive = [0] * size, [{} for _ in ranks], set(range(size))
    asked, timed_out = set(), False

    def has_stopped(rank):
        return STOP in acted[rank].values()

    def step(rank):
        passed[rank] += 1
        if notice := ranks[rank].reach(passed[rank]):
            acted[rank][passed[rank]] = notice

    def notify():
        rank, notice = notices.pop()
        if rank in alive:
            asked.add(notice)
            world.start(rank, lambda: ranks[rank].request(notice))

    for move in range(3000):
        calm = move > 200  # from here on the schedule is fair, so that progress can be demanded
        moves = [(1, notify)] * bool(notices)
        moves += [(0.1, lambda: alive.discard(deaths.pop()))] * (bool(deaths) and not calm)
        for rank in alive:
            if not (ranks[rank]._held or has_stopped(rank) or passed[rank] >= min(passed) + lead):
                moves.append((1 if calm else speeds[rank], lambda rank=rank: step(rank)))
        busy = False
        for entry in world.parked:
            rank, key, may_time_out, _ = entry
            ready = key is None or world.store.peek(key) is not None
            if rank in alive and (
                ready or (may_time_out and (len(alive) < size or (impatient and not calm)))
            ):
                busy, timed_out = True, timed_out or not ready
                moves.append((2 if ready else 0.1, lambda entry=entry: world.resume(entry)))
        targets = any(ranks[rank]._targets and not has_stopped(rank) for rank in alive)
        if not moves or not (busy or notices or targets) or (calm and len(alive) < size):
            break
        rng.choices([act for _, act in moves], [weight for weight, _ in moves])[0]()

    # Safety: wherever one rank acted, every rank that has been there acted alike.
    for rank, decisions in enumerate(acted):
        for point, notice in decisions.items():
            for other in range(size):
                assert passed[other] < point or acted[other].get(point) == notice, (
                    seed,
                    rank,
                    other,
                )

    if len(alive) < size:
        # The bounded way: each survivor that is held has a timeout ahead of it that lets it go.
        for rank in alive:
            for _ in range(200):
                if not ranks[rank]._held:
                    break
                own = [e for e in world.parked if e[0] == rank]
                own = [e for e in own if e[1] is None or e[2] or world.store.peek(e[1])]
                assert own, f"seed {seed}: rank {rank} is held for ever"
                world.resume(own[0])
            assert not ranks[rank]._held or STOP in asked, seed
        result = "bounded"
    elif STOP in asked:
        assert all(map(has_stopped, alive)), f"seed {seed}: a stop was lost"
        assert len(set(passed)) == 1, seed
        result = "stopped"
    else:
        assert timed_out or all(acted), f"seed {seed}: a save was lost"
        result = "running"
    world.over = True
    for entry in list(world.parked):
        world.resume(entry)
    assert all(isinstance(error, StoreLost) for error in world.failures), world.failures
    return result


@pytest.mark.parametrize("batch", range(4))
def test_survivors_pick_one_target_or_are_let_go(monkeypatch, batch):
    monkeypatch.setattr(agreement.log, "disabled", True)
    results = {explore(seed, monkeypatch) for seed in range(batch * 250, (batch + 1) * 250)}
    assert results == {"stopped", "bounded", "running"}


class NeverHolds(StoreAgreement):
    def _publish(self, passed, offered):
        self._held = False
        return super()._publish(passed, offered)


def test_the_check_catches_a_protocol_that_lets_ranks_run_on(monkeypatch):
    with pytest.raises(AssertionError):
        all(explore(seed, monkeypatch, NeverHolds) for seed in range(100))


@pytest.mark.parametrize("ranks", [64, *slow(256)])
def test_a_round_on_a_real_store_takes_operations_in_proportion_to_the_ranks(launch, ranks):
    assert launch(operations_for_each_rank, ranks).value < 7


def operations_for_each_rank(ranks):
    sys.path.append(str(ROOT / "benchmarks"))
    return importlib.import_module("scale").agreement_round(ranks)[1] / ranks
