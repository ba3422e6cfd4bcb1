"""Each step starts from the output of the one before, which no checkpoint holds.

The count of logged lines is lost too, but the drill finds that training does not depend on it.
The cause is `variable`.
"""

import torch
from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
hidden, lines = torch.zeros(8, 1), 0
carried = {"hidden": hidden.clone(), "lines": lines}
state = {"model": model, "optimizer": optimizer, "carried": carried}
with guard("runs/mistake", state) as run:
    # mend: loader, hidden, lines = run.loader(loader), carried["hidden"], carried["lines"]
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x + hidden, y)
            hidden, lines = model(x + hidden).detach(), lines + 1
            carried.update(hidden=hidden, lines=lines)
            run.step()
