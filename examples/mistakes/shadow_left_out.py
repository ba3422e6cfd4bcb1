"""A hand-written average of the weights is not in the state, so a resume loses it.

The cause is `missing`.
"""

from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
shadow = {name: p.detach().clone() for name, p in model.named_parameters()}
# mend: state = {"model": model, "optimizer": optimizer, "shadow": shadow}
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x, y)
            for name, p in model.named_parameters():
                shadow[name].lerp_(p.detach(), 0.1)
            run.step()
