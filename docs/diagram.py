"""Draws the diagram in protocol.md from the state machine's table."""

import re
from pathlib import Path

from reprieve.machine import TABLE, Machine, State

PAGE = Path(__file__).with_name("protocol.md")


def redrawn(text):
    edges = {}
    for row in TABLE:
        if row.next is not row.state:
            when = {None: "", True: " if stopping", False: " if not stopping"}[row.stopping]
            edges.setdefault((row.state, row.next, row.outcome), []).append(row.input.value + when)
    lines = ["stateDiagram-v2", f"[*] --> {Machine().state.name}"]
    for (old, new, outcome), inputs in edges.items():
        ending = f" ({outcome.value})" if outcome else ""
        lines.append(f"{old.name} --> {new.name}: {', '.join(inputs)}{ending}")
    lines.append(f"{State.EXITED.name} --> [*]")
    diagram = "\n    ".join(lines)
    return re.sub(r"```mermaid\n.*?```", f"```mermaid\n{diagram}\n```", text, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
