"""Trains a small model with Accelerate, inside a guard.

Stop the script in any way, and run it again to resume it.
"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from reprieve_accelerate import guard

if __name__ == "__main__":
    accelerator = Accelerator(gradient_accumulation_steps=3)
    set_seed(0)
    x = torch.randn(1024, 8)
    loader = DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), 16, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    with guard("runs/accelerate", accelerator=accelerator) as run:
        loader = run.loader(loader)
        for _ in run.epochs(3):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.mse_loss(model(x), y))
                    optimizer.step()
                    optimizer.zero_grad()
                run.step()
    accelerator.print("weights:", sum(p.double().sum().item() for p in model.parameters()))
