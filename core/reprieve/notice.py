"""A request to stop or to save."""

from __future__ import annotations

import math
import re
from datetime import timedelta

import attrs

from reprieve.errors import SettingError
from reprieve.util import units


def _grace(value: float | str | timedelta | None) -> float | None:
    if value is None or value == math.inf:
        return None if value is None else math.inf
    if isinstance(value, timedelta):
        value = value.total_seconds()
    # A source that subtracts the time from a deadline may find that it has passed.
    if isinstance(value, (int, float)) and value <= 0:
        return 0.0
    try:
        return units.seconds(value)
    except ValueError as error:
        raise SettingError(f"a notice's grace={value!r} cannot be used: {error}") from None


@attrs.frozen
class Notice:
    """Asks every rank to save and stop, or with `stop=False` only to save.

    `grace` is the time in seconds from now to the kill; None means the `grace` setting.
    With `requeue=False` the scheduler is not asked for another attempt.
    """

    reason: str = attrs.field(converter=str)
    grace: float | None = attrs.field(default=None, converter=_grace, kw_only=True)
    stop: bool = attrs.field(default=True, converter=bool, kw_only=True)
    requeue: bool = attrs.field(default=True, converter=bool, kw_only=True)


TIME_LIMIT = "time limit"  # the reason of the notice that a countdown gives
# No kill follows a Ctrl-C, and the person who pressed it can press it again.
CTRL_C = Notice("Ctrl-C", grace=math.inf, requeue=False)


# From `reprieve run`, which starts the workers again by itself. It watches for hangs meanwhile.
REGROUP = Notice("more nodes have come", grace=3600, requeue=False)
SNAPSHOT = "snapshot"  # how the reason of a request for one starts


def is_snapshot(notice: Notice) -> bool:
    return not notice.stop and re.fullmatch(rf"{SNAPSHOT} \d+", notice.reason) is not None


def kept_for_exit(grace: float) -> float:
    """The part of a grace that is kept for the requeue and the exit."""
    return min(5.0, grace / 4)


def strongest(*notices: Notice | None) -> Notice | None:
    """A stop beats a save, and that a snapshot. A person's stop beats a platform's.

    Otherwise the first wins.
    """
    given = [notice for notice in notices if notice is not None]
    return max(given, key=lambda n: (n.stop, not n.requeue, not is_snapshot(n)), default=None)
