"""HTML that is built from elements, so that whatever is not an element is escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import TypeAlias

import attrs


@attrs.frozen
class Markup:
    html: str


Content: TypeAlias = "Markup | str | Iterable[Content] | None"


def _render(content: Content) -> str:
    if content is None or isinstance(content, str):
        return html.escape(content or "")
    return content.html if isinstance(content, Markup) else "".join(map(_render, content))


def tag(element: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """`class_` is `class`, and `aria_label` is `aria-label`. None leaves an attribute out."""
    given = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    end = "" if element == "meta" else f"{_render(content)}</{element}>"
    return Markup(f"<{element}{given}>{end}")
