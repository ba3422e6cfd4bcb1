"""`reprieve drill`, which interrupts a script and compares it with an undisturbed run.

The undisturbed run is called the *baseline*. `runner.py` leads the drill. `faults.py` plans the
faults, and `traced_run.py` launches the command, in which `pytorch/drill/probe.py` injects them and
writes the traces. `traces.py` reads those, `comparison.py` finds where two runs differ, and
`causes.py` says why, once `trials.py` has tested the script's variables.
"""
