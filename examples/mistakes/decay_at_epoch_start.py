"""Each resume halves the learning rate once more, because it enters the epoch from the top.

The cause is `epoch-start`.
"""

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        # mend: if not run.mid_epoch: optimizer.param_groups[0]["lr"] /= 2
        optimizer.param_groups[0]["lr"] /= 2
        for x, y in loader:
            learn(model, optimizer, x, y)
            run.step()
