"""The page's drawings. Widths are in percent, so they fit any window and text keeps its size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from reprieve.diagnostics.report.markup import Content, Markup, tag
from reprieve.diagnostics.report.summary import Figures
from reprieve.util.units import show_seconds

LABELS = {
    "training": "Training",
    "saving": "Saving",
    "starting": "Starting",
    "waiting": "Waiting in the queue",
    "redone": "Work done twice",
    "hung": "Hung",
}
# A shape each, so that colour is not needed to tell them apart.
SIGNS = {"notice": "▼", "crash": "✕", "hang": "◆", "kill": "●", "cut short": "■"}
_ATTEMPTS_IN_ROW, _MOST_ROWS, _COLUMNS = 30, 20, 200
_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


def duration(seconds: float) -> str:
    if seconds < 0:
        return f"-{duration(-seconds)}"
    if seconds < 0.1:
        return f"{seconds * 1000:.0f} ms" if seconds else "0 s"
    if 120 <= seconds < 600:
        return f"{seconds / 60:.1f}".removesuffix(".0") + " min"
    return show_seconds(seconds) if seconds < 72 * 3600 else f"{seconds / 86400:.1f} days"


def _percent(share: float) -> str:
    return f"{100 * min(1.0, max(0.0, share)):.3f}%"


def _svg(label: str, height: int, *content: Content) -> Markup:
    return tag("svg", content, width="100%", height=height, role="img", aria_label=label)


def _box(part: str, begin: float, end: float, y: float, height: float, tip: str) -> Markup:
    place = {"x": _percent(begin), "width": _percent(end - begin)}
    return tag("rect", tag("title", tip), class_=part, y=y, height=height, **place)


def bar(seconds: Mapping[str, float], height: int) -> Markup:
    whole, at, boxes = sum(seconds.values()), 0.0, []
    for part, spent in seconds.items():
        if spent:
            tip = f"{LABELS[part]}: {duration(spent)}"
            boxes.append(_box(part, at, at := at + spent / whole, 0, height, tip))
    return _svg("Shares of the time", height, boxes)


def _axis(wall: float, top: int, bottom: int) -> Iterator[Markup]:
    step = next((s for s in _TICKS_S if wall / s <= 6), math.ceil(wall / 6 / 86400) * 86400)
    for at in range(0, math.ceil(wall * 0.93), step):
        x = _percent(at / wall)
        yield tag("line", class_="grid", x1=x, x2=x, y1=top, y2=bottom)
        yield tag("text", duration(at).replace(".0 ", " "), x=x, y=bottom + 14)


def progress(run: Figures) -> Markup:
    """The step against the wall time. It falls back where work was lost."""
    wall, top = run.wall or 1, max(each.last_step for each in run.attempts)
    points: list[tuple[float, int]] = []
    for own in filter(None, (each.progress for each in run.attempts)):
        points += [(points[-1][0], own[0][1]), *own] if points else own
    # One for each place that a screen can tell apart.
    places = (f"{1000 * at / wall:.1f},{100 - 100 * step / (top or 1):.1f}" for at, step in points)
    line = tag("polyline", class_="steps", points=" ".join(dict.fromkeys(places)))
    plot = tag("svg", line, y=18, height=90, viewBox="0 0 1000 100", preserveAspectRatio="none")
    return _svg(
        "The step against the wall time",
        128,
        _axis(wall, 18, 108),
        (tag("line", class_="grid", x1=0, x2="100%", y1=y, y2=y) for y in (18, 108)),
        tag("text", f"step {top:,}", x=0, y=12),
        plot,
    )


def rows_of(run: Figures) -> int:
    return min(_MOST_ROWS, math.ceil(len(run.attempts) / _ATTEMPTS_IN_ROW))


def timeline(run: Figures) -> Markup:
    """One strip of the wall time. With many attempts it wraps, as a line of text does."""
    rows = rows_of(run)
    length = (run.wall or 1) / rows
    pitch, height = (58, 26) if rows == 1 else (42, 12)

    def place(at: float) -> tuple[int, float]:
        row = min(rows - 1, max(0, int(at / length)))
        return row, at / length - row

    drawn, labelled = [], (-1, 0.0)
    for each in run.attempts:
        for span in each.spans:
            tip = f"Attempt {each.number}. {LABELS[span.part]}: {duration(span.end - span.begin)}"
            for row in range(place(span.begin)[0], place(span.end)[0] + 1):
                begin, end = max(0, span.begin / length - row), min(1, span.end / length - row)
                drawn.append(_box(span.part, begin, end, row * pitch + 15, height, tip))
        own = [span for span in each.spans if span.part != "waiting"]
        row, x = place(own[0].begin) if own else labelled
        if (row, x) > labelled and x < 0.97:
            labelled = (row, x + 0.03 * len(str(each.number)))
            y = row * pitch + height + 27
            drawn.append(tag("text", str(each.number), x=_percent(x), y=y))
    if len(run.saves) <= _COLUMNS * rows / 4:
        for save in run.saves:
            row, x = place(save.at)
            begin = max(0, x - (save.seconds or 0) / length)
            held = save.seconds if save.held is None else save.held
            end = begin + max(0.0015, (held or 0) / length)
            tip = f"Saved step {save.step:,}"
            drawn.append(_box("saving", begin, min(1, end), row * pitch + 15, height, tip))
    for kind, moment in [
        *(("notice", notice) for notice in run.notices),
        *((failure.kind, failure) for failure in run.failures),
    ]:
        row, x = place(moment.at)
        title = tag("title", f"Attempt {moment.attempt}, {kind}: {moment.reason or 'no reason'}")
        style = "sign notice" if kind == "notice" else "sign failure"
        drawn.append(
            tag("text", SIGNS[kind], title, class_=style, x=_percent(x), y=row * pitch + 12)
        )
    return _svg("The attempts along the wall time", rows * pitch, drawn)


def columns(label: str, values: Sequence[float], show: Callable[[float], str]) -> Markup:
    """One for each value in turn, or for the largest of a few where there are too many."""
    size = math.ceil(len(values) / _COLUMNS)
    tops = [max(values[at : at + size]) for at in range(0, len(values), size)]
    most, slots = max(tops), max(len(tops), 12)
    boxes = []
    for index, value in enumerate(tops):
        height = round(max(1, 60 * value / (most or 1)), 1)
        end = index + (0.8 if slots < 80 else 1)
        boxes.append(_box("saving", index / slots, end / slots, 80 - height, height, show(value)))
    return _svg(
        label,
        82,
        tag("text", f"{label}, up to {show(most)}", x=0, y=12),
        tag("line", class_="grid", x1=0, x2="100%", y1=80, y2=80),
        boxes,
    )
