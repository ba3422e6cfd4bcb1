"""The report as one page of HTML, which has no script and loads nothing."""

from __future__ import annotations

import base64
import hashlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import resources

from reprieve.diagnostics.report import charts
from reprieve.diagnostics.report.advice import Advice, count
from reprieve.diagnostics.report.charts import LABELS, SIGNS, duration
from reprieve.diagnostics.report.markup import Content, Markup, tag
from reprieve.diagnostics.report.summary import Failure, Figures, Heard
from reprieve.diagnostics.report.time_breakdown import CLEAN, Account
from reprieve.util.units import show_bytes

_ROWS_SHOWN, _NUMBERS_SHOWN = 12, 8
_NONE = "\N{EN DASH}"


def _maybe(value: float | None, show: Callable[[float], str] = duration) -> str:
    return _NONE if value is None else show(value)


def _when(moment: float | None) -> str:
    return _maybe(moment, lambda at: time.strftime("%Y-%m-%d %H:%M", time.gmtime(at)))


def _listed(noun: str, numbers: Sequence[int]) -> str:
    more = len(numbers) - _NUMBERS_SHOWN
    shown = ", ".join(map(str, numbers[:_NUMBERS_SHOWN])) + (f" and {more} more" * (more > 0))
    return f"{noun}{'s' * (len(numbers) > 1)} {shown}"


def _folded(items: Sequence[Markup], wrap: Callable[[Sequence[Markup]], Content]) -> Content:
    """The last few, and the rest behind a click."""
    earlier = items[:-_ROWS_SHOWN]
    summary = tag("summary", count(len(earlier), "earlier one"), class_="faint")
    return tag("details", summary, wrap(earlier)) if earlier else None, wrap(items[-_ROWS_SHOWN:])


def _table(heads: Sequence[str], rows: Sequence[Markup]) -> Content:
    head = tag("tr", (tag("th", text, scope="col") for text in heads))
    return _folded(rows, lambda some: tag("div", tag("table", head, some), class_="scroll"))


def _cells(*contents: Content) -> list[Markup]:
    return [tag("td", content) for content in contents]


def _about(run: Figures, *parts: str) -> str:
    return "≈ " * any(map(run.is_estimate, parts))


def _tiles(run: Figures) -> Markup:
    ran = [part for part in LABELS if part != "waiting"]
    lost = sum(each.steps_lost for each in run.attempts)
    killed = any(each.outcome == "killed" for each in run.attempts)
    tiles = {
        "Goodput": _about(run, "training") + _maybe(run.goodput, "{:.0%}".format),
        "Without the queue": _about(run, *ran) + _maybe(run.goodput_while_running, "{:.0%}".format),
        "Wall time": duration(run.wall),
        "Attempts": f"{len(run.attempts):,}",
        "Steps lost": f"{'≥ ' * killed}{lost:,}",
    }
    pairs = (tag("div", tag("dt", name), tag("dd", value)) for name, value in tiles.items())
    return tag("dl", pairs, class_="tiles")


def _time(run: Figures) -> Content:
    def entry(part: str) -> Markup:
        swatch = tag("svg", tag("rect", class_=part, width=10, height=10), width=10, height=10)
        spent = _about(run, part) + duration(run.seconds[part])
        share = tag("span", f"{run.share(part):.1%}", class_="faint")
        return tag("li", swatch, f"{LABELS[part]} ", tag("b", spent), " ", share)

    parts = [part for part in LABELS if part != "hung" or run.seconds[part]]
    return charts.bar(run.seconds, 22), tag("ul", map(entry, parts), class_="key")


def _timeline(run: Figures) -> Content:
    kinds = {failure.kind for failure in run.failures} | ({"notice"} if run.notices else set())
    key = (
        tag("li", tag("span", sign, class_="notice" if kind == "notice" else "failure"), f" {kind}")
        for kind, sign in SIGNS.items()
        if kind in kinds
    )
    rows = charts.rows_of(run)
    note = "Numbers are attempts." + f" Each row is {duration(run.wall / rows)}." * (rows > 1)
    key_list = tag("ul", key, tag("li", note), class_="key faint")
    return charts.progress(run), charts.timeline(run), key_list


def _advice(advice: Sequence[Advice]) -> Content:
    def item(each: Advice) -> Markup:
        pieces = each.remedy.split("`")
        remedy = (tag("code", piece) if i % 2 else piece for i, piece in enumerate(pieces))
        return tag("li", tag("b", each.problem), tag("div", remedy))

    return tag("ul", map(item, advice)) if advice else tag("p", "Nothing stands out.")


def _notice(notice: Heard) -> Markup:
    margin: Content = "no deadline" if notice.result == "saved" else notice.result
    if notice.margin is not None:
        margin = duration(notice.margin)
    bad = notice.result == "missed" or (notice.margin or 0) < 0
    return tag(
        "tr",
        _cells(str(notice.attempt), f"{notice.step:,}"),
        tag("td", notice.reason or _NONE, class_="text"),
        tag("td", notice.cause or "not known", class_="text"),
        _cells(_maybe(notice.grace), _maybe(notice.saved_after)),
        tag("td", margin, class_="bad" if bad else None),
    )


def _failure(alike: Sequence[Failure], *, opened: bool) -> Markup:
    last, body = alike[-1], []
    where = _listed("attempt", [failure.attempt for failure in alike])
    where += f", {'last ' * (len(alike) > 1)}at step {last.step:,}"
    for stack in last.stacks:
        whose = _listed("Rank", stack.ranks) if stack.ranks else "A rank"
        order = ", most recent call first" * (last.kind == "hang")
        body += [tag("p", whose + order), tag("pre", "\n".join(stack.lines) or "no stack")]
    return tag(
        "details",
        tag(
            "summary",
            tag("b", last.kind.capitalize(), class_="bad"),
            tag("span", f" in {where}: ", class_="faint"),
            last.reason or "no reason is given",
        ),
        body or tag("p", "It left no stack."),
        tag("p", "Log: ", tag("code", last.log), class_="faint") if last.log else None,
        open="" if opened and body else None,
    )


def _failures(run: Figures) -> Content:
    groups: dict[str, list[Failure]] = {}
    for failure in run.failures:
        key = repr((failure.kind, failure.reason, failure.stacks))
        groups[key] = groups.pop(key, [])
        groups[key].append(failure)
    shown = [_failure(alike, opened=len(groups) <= 2) for alike in groups.values()]
    return _folded(shown, list) if shown else tag("p", "None.")


def _saves(run: Figures) -> Content:
    def known(name: str) -> list[float]:
        return [value for save in run.saves if (value := getattr(save, name)) is not None]

    def rows() -> Iterator[Markup]:
        for label, name, show in [
            ("Time to commit", "seconds", duration),
            ("Training held, by those in the background", "held", duration),
            ("Size", "bytes", show_bytes),
            ("Written, less what was unchanged", "written", show_bytes),
        ]:
            if values := known(name):
                figures = map(show, (statistics.median(values), max(values), sum(values)))
                yield tag("tr", _cells(label, f"{len(values):,}", *figures))

    if not run.saves:
        return tag("p", "None.")
    drawn = (
        tag("div", charts.columns(label, values, show))
        for label, values, show in [
            ("Time of each", known("seconds"), duration),
            ("Size of each", known("bytes"), show_bytes),
        ]
        if values
    )
    heads = ["", "Saves", "Median", "Most", "In all"]
    return tag("div", drawn, class_="pair"), _table(heads, list(rows()))


def _attempt(each: Account) -> Markup:
    own = {part: spent for part, spent in each.seconds.items() if part != "waiting"}
    steps = _NONE if each.first_step is None else f"{each.first_step:,} to {each.last_step:,}"
    where = [each.host, each.job_id and f"job {each.job_id}"]
    where.append(count(each.world_size, "rank") if each.world_size else None)
    outcome = tag("span", each.outcome, class_=None if each.outcome in CLEAN else "bad")
    return tag(
        "tr",
        _cells(str(each.number), _when(each.time), duration(each.seconds["waiting"])),
        _cells("≈ " * bool(each.doubts) + duration(sum(own.values())), charts.bar(own, 10)),
        _cells(steps, f"{each.steps_lost:,}"),
        tag("td", outcome, title=each.reason),
        tag("td", ", ".join(filter(None, where)), class_="text faint"),
    )


def _body(name: str, run: Figures, advice: Sequence[Advice]) -> Iterator[Content]:
    yield tag("h1", name)
    state = tag("b", run.state.capitalize(), class_=None if run.state in CLEAN else "bad")
    began = run.attempts[0].time
    since = f" Began {_when(began)} UTC." if began else None
    yield tag("p", state, f", at step {run.step:,}.", since)
    yield _tiles(run)
    notices = ["Attempt", "Step", "Notice", "Cause", "Grace", "Saved after", "Margin"]
    attempts = ["", "Began (UTC)", "Waited", "Ran", "Its time", "Steps", "Lost", "Ending", "Where"]
    sections: dict[str, Content] = {
        "Where the time went": _time(run),
        "Timeline": _timeline(run),
        "What to change": _advice(advice),
        "Notices": _table(notices, list(map(_notice, run.notices)))
        if run.notices
        else tag("p", "None."),
        "Hangs and crashes": _failures(run),
        "Saves": _saves(run),
        "Attempts": _table(attempts, list(map(_attempt, run.attempts))),
    }
    if run.estimates:
        items = (tag("li", f"{_listed('Attempt', e.attempts)}: {e.why}") for e in run.estimates)
        sections["Estimates, marked ≈"] = tag("ul", items)
    for title, content in sections.items():
        yield tag("section", tag("h2", title), content)


def render(name: str, run: Figures, advice: Sequence[Advice]) -> str:
    style = resources.files("reprieve.diagnostics.report").joinpath("page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: Reprieve report"),
        tag("style", Markup(style)),
    )
    body = tag("body", tag("main", _body(name, run, advice)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en').html}\n"
