"""Phases: train a new head, and then the whole model with another optimizer and an EMA.

    python examples/recipes/phases.py

Stop the script in any way, and run the same command again to resume it.
"""

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from reprieve_torch import guard

torch.manual_seed(0)
points = torch.randn(256, 8)
data = TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())
body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1))
head = nn.Linear(32, 2)
model = nn.Sequential(body, head)


def descend(optimizer, x, y):
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def evaluate(network):
    x, y = data.tensors
    network.eval()
    loss = nn.functional.cross_entropy(network(x), y).item()
    network.train()
    return loss


body.requires_grad_(False)
state = {"model": model, "optimizer": torch.optim.Adam(head.parameters(), lr=1e-2)}
with guard("runs/phases", state) as run:
    loader = run.loader(DataLoader(data, batch_size=32, shuffle=True))
    for epoch in run.epochs(2, name="head"):
        for x, y in loader:
            descend(state["optimizer"], x, y)
            run.step()
        print(f"head, epoch {epoch}: loss {evaluate(model)}")

    # Every attempt that gets this far runs these lines. If its checkpoint is from the second
    # phase, the guard fills the new objects when that phase's loop begins.
    body.requires_grad_(True)
    state["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    state["ema"] = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))

    for epoch in run.epochs(3, name="all"):
        for x, y in loader:
            descend(state["optimizer"], x, y)
            state["ema"].update_parameters(model)
            run.step()
        print(f"all, epoch {epoch}: loss {evaluate(model)}")

print(f"loss of the EMA: {evaluate(state['ema'])}")
