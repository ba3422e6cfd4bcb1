"""The warm-up depends on a batch index that starts from zero again after a resume.

The cause is `enumerate`.
"""

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for epoch in run.epochs(3):
        # mend: for index, (x, y) in loader.enumerate():
        for index, (x, y) in enumerate(loader):
            optimizer.param_groups[0]["lr"] = 0.001 * (1 + epoch * len(loader) + index)
            learn(model, optimizer, x, y)
            run.step()
