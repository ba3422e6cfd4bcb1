"""The noise comes from a generator that is not in the state, so a resume repeats the noise.

The cause is `missing`.
"""

import torch
from parts import build, learn

from reprieve_torch import guard

model, optimizer, loader = build()
noise = torch.Generator().manual_seed(1)
# mend: state = {"model": model, "optimizer": optimizer, "noise": noise}
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            learn(model, optimizer, x + torch.randn(x.shape, generator=noise) / 10, y)
            run.step()
