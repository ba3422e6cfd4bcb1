"""The run folder is named after the time, so each attempt starts a new run in a new folder.

The cause is `path`.
"""

import time

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
state = {"model": model, "optimizer": optimizer}
# mend: with guard("runs/mistake", state) as run:
with guard(f"runs/{time.time()}", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x, y)
            run.step()
