"""The learning rate depends on a count of samples that no checkpoint holds.

The cause is `variable`.
"""

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
seen = 0
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            # mend: seen = (run.steps + 1) * len(x)
            seen += len(x)
            optimizer.param_groups[0]["lr"] = 0.1 / seen**0.5
            learn(model, optimizer, x, y)
            run.step()
