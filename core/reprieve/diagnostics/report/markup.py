"""Builds HTML from elements. All text that is not a `Markup` is escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import TypeAlias

import attrs


@attrs.frozen
class Markup:
    """HTML that is safe to put into the page as it is."""

    html: str


Content: TypeAlias = "Markup | str | Iterable[Content] | None"


def tag(element: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """Return an element with the given content.

    Write the attribute `class` as `class_`, and `aria-label` as `aria_label`. An attribute whose
    value is None is left out.
    """
    attribute_text = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    opening = f"<{element}{attribute_text}>"
    if element == "meta":  # This is the only element on the page that has no closing tag.
        return Markup(opening)
    return Markup(f"{opening}{_render(content)}</{element}>")


def _render(content: Content) -> str:
    if content is None:
        return ""
    if isinstance(content, str):
        return html.escape(content)
    if isinstance(content, Markup):
        return content.html
    return "".join(map(_render, content))
