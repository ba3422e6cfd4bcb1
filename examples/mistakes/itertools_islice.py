"""Each epoch is to have four steps, but `itertools.islice` counts from zero again after a resume.

The cause is `islice`.
"""

from itertools import islice

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(4):
        # mend: for index, (x, y) in loader.enumerate():
        for x, y in islice(loader, 4):
            # mend: if index >= 4: break
            # The count has to be the loader's own.
            learn(model, optimizer, x, y)
            run.step()
