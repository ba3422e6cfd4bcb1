"""After a stop at an epoch's last step, the resumed loop has no batch left to set `loss`.

The cause is `crash`.
"""

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
last = {"loss": None}
state = {"model": model, "optimizer": optimizer, "last": last}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            loss = last["loss"] = learn(model, optimizer, x, y)
            run.step()
        # mend: print(last["loss"])
        print(loss)
