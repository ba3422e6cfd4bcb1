"""The scheduler is stepped after `run.step()`, so each stop skips one of its steps.

The cause is `after-step`.
"""

import torch
from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x, y)
            # mend: scheduler.step()
            run.step()
            # mend: run.step()
            scheduler.step()
