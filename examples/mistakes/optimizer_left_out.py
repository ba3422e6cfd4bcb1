"""The optimizer is not in the state, so Adam's moments start from zero after a resume.

The cause is `missing`.
"""

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
# mend: state = {"model": model, "optimizer": optimizer}
state = {"model": model}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x, y)
            run.step()
