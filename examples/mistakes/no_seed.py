"""The script sets no seed, so each start has different weights, and no two runs can be compared.

The cause is `unrepeatable`.
"""

from parts import build, learn

from reprieve_torch import guard

# mend: model, optimizer, loader = build(seed=0)
model, optimizer, loader = build(seed=None)
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x, y)
            run.step()
