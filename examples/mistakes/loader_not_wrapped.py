"""The script discards the wrapped loader, so a resume starts the epoch's data over.

The cause is `loader`.
"""

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    # mend: loader = run.loader(loader)
    run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x, y)
            run.step()
