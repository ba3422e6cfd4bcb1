"""After a resume, `itertools.cycle` caches only the rest of one pass, and repeats that part.

The cause is `cycle`.
"""

import itertools

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    # mend: batches = loader.cycle()
    batches = itertools.cycle(loader)
    while run.steps < 18:
        learn(model, optimizer, *next(batches))
        run.step()
