"""Each attempt trains for three more epochs, because the epoch count starts from zero again.

The cause is `range`.
"""

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    # mend: for _ in run.epochs(3):
    for _ in range(3):
        for x, y in loader:
            learn(model, optimizer, x, y)
            run.step()
