"""Looks at the script's own frames, to name what a resume would lose and no state can reach.

| Module | Job |
|---|---|
| `expressions.py` | The symbolic values in which the analysis speaks of code. |
| `bytecode.py`, `stack_machine.py` | Turn a code object into basic blocks, on any Python. |
| `graph.py` | Loops, and walks over the blocks. |
| `values.py`, `scope.py` | Read live objects and variables, without running the script's code. |
| `effects.py`, `accesses.py`, `calls.py` | What a block and its calls read and write. |
| `place.py` | One frame at a safe point: its loops, and where a value came from. |
| `carried.py`, `excuses.py` | The variables that a resume loses, and those that only seem so. |
| `aliases.py` | The variables that come back because they began as an entry of the state. |
| `iterables.py`, `loops.py` | What a loop goes over, and whether a resume would start it anew. |
| `restored.py`, `fingerprint.py` | What a resume restores, and what has changed in place. |
| `survey.py` | Puts these together for the current stack. The drill uses it too. |
| `losses.py`, `wording.py` | What was found, and the warning for it. |
| `inspector.py` | Decides when to look. |
| `unbound.py` | Explains a NameError that comes from a loop which a resume has skipped. |

Only `inspector.py` needs torch.
"""
