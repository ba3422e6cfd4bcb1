"""The scaler is not in the state, so a resume resets the loss scale to its initial value.

The cause is `missing`.
"""

import torch
from parts import build

from reprieve_torch import guard

model, optimizer, loader = build()
scaler = torch.amp.GradScaler("cpu", growth_interval=4)
# mend: state = {"model": model, "optimizer": optimizer, "scaler": scaler}
state = {"model": model, "optimizer": optimizer}
with guard("runs/mistake", state) as run:
    loader = run.loader(loader)
    for _ in run.epochs(3):
        for x, y in loader:
            scaler.scale((model(x) - y).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.step()
