"""The scheduler is not in the state, so the schedule starts over after a resume.

The cause is `missing`.
"""

import torch
from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
# mend: state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x, y)
            scheduler.step()
            run.step()
