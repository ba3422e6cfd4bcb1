"""A sweep: one run for each trial, of which those that fall behind are pruned.

    python examples/recipes/sweep.py

Stop the script in any way, and run the same command again to resume it. The trials that have
finished then train nothing, and return the results that they had.
"""

import itertools
import statistics

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from reprieve_torch import guard

EPOCHS = 3

points = torch.randn(192, 8, generator=torch.Generator().manual_seed(0))
labels = (points[:, 0] * points[:, 1] > 0).long()


@torch.no_grad()
def evaluate(model):
    return nn.functional.cross_entropy(model(points[128:]), labels[128:]).item()


def trial(number, config, bar):
    """Return the loss after each epoch. A trial is pruned if its second loss is above `bar`."""
    torch.manual_seed(number)
    width = config["width"]
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=config["rate"])
    loader = DataLoader(TensorDataset(points[:128], labels[:128]), batch_size=16, shuffle=True)

    state = {"model": model, "optimizer": optimizer, "losses": []}
    # If the grid is edited, this folder may hold another trial. `strict` then refuses it.
    with guard(f"runs/sweep/trial-{number}", state, config=config, strict=True) as run:
        loader = run.loader(loader)
        for epoch in run.epochs(EPOCHS):
            for x, y in loader:
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.step()
            state["losses"].append(evaluate(model))
            print(f"trial {number}, epoch {epoch}: loss {state['losses'][-1]}")
            if epoch == 1 and state["losses"][-1] > bar:
                break  # Unlike an exception, this lets the run finish and keep its results.
    return state["losses"]


configs = [{"rate": r, "width": w} for r, w in itertools.product([3e-2, 1e-3], [16, 64])]
results = []
for number, config in enumerate(configs):
    bar = statistics.median(losses[1] for losses in results) if results else float("inf")
    results.append(trial(number, config, bar))

last_losses = [losses[-1] for losses in results]
best = configs[last_losses.index(min(last_losses))]
print(f"best: {best}; epochs: {[len(losses) for losses in results]}; losses: {last_losses}")
