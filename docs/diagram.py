"""Draws the state diagram in internals/architecture.md from the state machine's table."""

import re
from pathlib import Path

from reprieve.machine import TABLE, Machine, State

PAGE = Path(__file__).parent / "internals/architecture.md"

_CONDITIONS = {None: "", True: " if stopping", False: " if not stopping"}


def diagram():
    """Return the Mermaid source of the diagram. Inputs that keep the state are left out."""
    inputs_by_edge = {}
    for row in TABLE:
        if row.next is not row.state:
            inputs = inputs_by_edge.setdefault((row.state, row.next, row.outcome), [])
            inputs.append(row.input.value + _CONDITIONS[row.stopping])
    lines = ["stateDiagram-v2", f"[*] --> {Machine().state.name}"]
    for (old, new, outcome), inputs in inputs_by_edge.items():
        ending = f" ({outcome.value})" if outcome else ""
        lines.append(f"{old.name} --> {new.name}: {', '.join(inputs)}{ending}")
    lines.append(f"{State.EXITED.name} --> [*]")
    return "\n    ".join(lines)


def redrawn(text):
    """Return the page's text with an up-to-date state diagram. Its other diagram is left alone."""
    [old] = re.findall(r"```mermaid\n(stateDiagram.*?)\n```", text, flags=re.DOTALL)
    return text.replace(old, diagram())


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
