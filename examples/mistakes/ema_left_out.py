"""The EMA model is not in the state, so a resume loses it, although training is not affected.

The cause is `missing`.
"""

import torch
from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
ema = torch.optim.swa_utils.AveragedModel(model)
# mend: state = {"model": model, "optimizer": optimizer, "ema": ema}
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x, y)
            ema.update_parameters(model)
            run.step()
