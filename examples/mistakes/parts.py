"""The model, the data and the training step that the other scripts in this folder share.

Each of those scripts makes one mistake, and its docstring gives the cause that the drill reports:

    reprieve drill -- python examples/mistakes/scheduler_left_out.py

To fix a script, find each comment that starts with "mend:", and use the code in that comment in
place of the line below it.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def build(seed=0):
    if seed is not None:
        torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
    x = torch.linspace(-2, 2, 4 * 48).view(48, 4)
    loader = DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), 8, shuffle=True)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01), loader


def learn(model, optimizer, x, y):
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
