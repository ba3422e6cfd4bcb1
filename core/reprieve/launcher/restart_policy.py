"""What to do once a set of workers has gone. Node 0 decides, from what all nodes have seen."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from reprieve.launcher import hang_detection
from reprieve.notice import NEW_NODES, Notice, encode_notice, signal_notice
from reprieve.util.units import show_seconds

FINISHED, STOPPED, REGROUPED, RESTARTED, FAILED = "finish", "stop", "regroup", "restart", "fail"
HUNG = 124  # as timeout(1) has it

Rank = Mapping[str, Any]  # as `Crew.account` gives it


@attrs.frozen(kw_only=True)
class Verdict:
    action: str
    code: int = 0
    why: str = ""
    notice: dict[str, Any] | None = None  # Of a stop, as `encode_notice` gives it.
    rank: int | None = None  # to blame
    step: int = 0  # the furthest that any rank got
    hang: float = 0.0  # the limit that was passed, if it is one
    stacks: list[Any] = attrs.field(factory=list)
    tail: list[str] = attrs.field(factory=list)
    log: str | None = None
    meet_again: bool = False  # the set of nodes has changed
    wants_requeue: bool = False  # and no guard has seen to it
    restarts: int = 0  # so far, with this one
    kind: str = ""  # of a failure, less what differs from one time to the next
    rescue: bool = False  # the newest snapshot is to be kept


def stop_message(number: int, notice: Notice | None = None) -> dict[str, Any]:
    """Describe a stop for the other nodes. `number` is the signal to pass on to the workers."""
    return {"signal": number, "notice": encode_notice(notice or signal_notice(number))}


def exit_code(status: int) -> int:
    """As a shell reports it. A negative status is a signal's number."""
    return 128 - status if status < 0 else status


def show_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def ending(nodes: Sequence[Mapping[str, Any]], lost: Sequence[int], stop_code: int) -> Verdict:
    """What has happened. A failure is FAILED here, whether or not a restart is left."""
    ranks = [rank for node in nodes for rank in node["ranks"]]
    facts = [rank["facts"] for rank in ranks]
    step = max((rank["steps"] for rank in ranks), default=0)
    notice = next(filter(None, (node["notice"] for node in nodes)), None)
    clean = not lost and all(rank["status"] == 0 for rank in ranks)
    stops = [each for each in facts if each.get("stop") not in (None, encode_notice(NEW_NODES))]
    finished = all(each.get("outcome") == "finished" for each in facts)
    alarms = [node["alarm"] for node in nodes if node["alarm"]]
    regroup = any(node["regroup"] for node in nodes)
    # A script with no guard may well answer a notice by saving and exiting with 0.
    if clean and (finished or not (notice or stops or regroup)):
        return Verdict(action=FINISHED, step=step)
    if notice or stops:
        decided = [each for each in stops if "requeued" in each]
        interrupted = notice is not None and notice["signal"] == signal.SIGINT
        code = decided[0]["exit_code"] if decided else 130 if interrupted else stop_code
        guarded = any(rank["guarded"] for rank in ranks)
        cause = stops[0]["stop"] if stops else notice and notice["notice"]
        assert cause is not None
        wanted = guarded and not decided and not interrupted
        wanted = wanted and all(each["stop"]["requeue"] for each in stops)
        about = {"why": cause["reason"], "notice": cause, "wants_requeue": wanted}
        return Verdict(action=STOPPED, code=code, step=step, **about)
    if lost:
        why = f"node {lost[0]} is out of reach, or its launcher has died"
        return Verdict(action=FAILED, code=1, why=why, step=step, meet_again=True)
    if hang := next((alarm for alarm in alarms if "phase" in alarm), None):
        # A rank that has raised may then be stuck on its way out, with the others waiting for it.
        if any(rank.get("raised") for rank in ranks):
            return attrs.evolve(_crash(ranks, step), meet_again=regroup)
        verdict = _hang([rank for rank in ranks if "stack" in rank], hang, step)
        return attrs.evolve(verdict, meet_again=regroup)
    if regroup:
        return Verdict(action=REGROUPED, why=NEW_NODES.reason, step=step, meet_again=True)
    return _crash(ranks, step)


def _hang(ranks: Sequence[Rank], hang: Mapping[str, Any], step: int) -> Verdict:
    why = f"no progress for {show_seconds(hang['limit'])}, the limit of --{hang['phase']}"
    blamed, sign = (hang_detection.culprit(ranks) if ranks else None) or ([], "")
    if blamed:
        why += f"; the others wait for {show_ranks(blamed)}, which {sign}"
    stacks = hang_detection.by_stack(ranks, blamed)
    rank = blamed[0] if blamed else None
    about = {"rank": rank, "step": step, "hang": hang["limit"], "kind": sign, "stacks": stacks}
    return Verdict(action=FAILED, code=HUNG, why=why, **about)


def _crash(ranks: Sequence[Rank], step: int) -> Verdict:
    def order(rank: Rank) -> tuple[bool, bool, float]:
        facts = rank["facts"]
        reported = facts.get("outcome") == "failed"
        failed = (reported and not facts["secondary"]) or (rank["status"] and not rank["dismissed"])
        # The peers of a rank that dies at once may fail before its end has been seen.
        sudden = 5 if (rank["status"] or 0) < 0 else 1
        at = facts["at"] if reported else rank["ended_at"] - sudden
        return not failed, reported and facts["secondary"], at

    first = min(ranks, key=order)
    status = first["facts"].get("exit_code") if first["dismissed"] else first["status"]
    status = status or 1
    how = f"failed with status {status}"
    if status < 0:
        known = -status in set(signal.Signals)
        how = f"was killed by {signal.Signals(-status).name if known else f'signal {-status}'}"
    elif first["facts"].get("outcome") == "failed":
        how += f": {first['facts']['why']}"
    return Verdict(
        action=FAILED,
        code=exit_code(status),
        why=f"rank {first['rank']} {how}",
        kind=re.sub(r"[\d.]+", "", how),
        rank=first["rank"],
        step=step,
        tail=first.get("tail", []),
        log=first["log"],
    )
