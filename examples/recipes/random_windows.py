"""A loop with no DataLoader: a language model that trains on random windows of one long text.

    python examples/recipes/random_windows.py

Stop the script in any way, and run the same command again to resume it.
"""

import math
from pathlib import Path

import torch
from torch import nn

from reprieve_torch import guard

STEPS, WARM_UP, EVALUATE_EVERY, PEAK_RATE = 60, 10, 20, 1e-2
BATCH_SIZE, CONTEXT, WIDTH = 32, 8, 16

text = torch.tensor(list(Path(__file__).read_bytes()))
training_text, validation_text = text[:-400], text[-400:]


def draw(source):
    """Return random windows and the byte after each. The guard saves torch's global generator."""
    windows = source.unfold(0, CONTEXT + 1, 1)
    chosen = windows[torch.randint(len(windows), (BATCH_SIZE,))]
    return chosen[:, :-1], chosen[:, -1]


def rate_at(step):
    if step < WARM_UP:
        return PEAK_RATE * (step + 1) / WARM_UP
    return PEAK_RATE * (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2


@torch.no_grad()
def evaluate(model):
    model.eval()
    x, y = draw(validation_text)
    loss = nn.functional.cross_entropy(model(x), y).item()
    model.train()
    return loss


torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(256, WIDTH), nn.Flatten(), nn.Dropout(0.1), nn.Linear(CONTEXT * WIDTH, 256)
)
optimizer = torch.optim.AdamW(model.parameters())

# Each step draws the batch of the next one, so at a checkpoint that batch is part of the state.
state = {"model": model, "optimizer": optimizer, "batch": draw(training_text), "best": math.inf}
with guard("runs/random-windows", state) as run:
    while run.steps < STEPS:
        for group in optimizer.param_groups:
            group["lr"] = rate_at(run.steps)
        x, y = state["batch"]
        loss = nn.functional.cross_entropy(model(x), y)
        state["batch"] = draw(training_text)  # On a GPU, this overlaps with the forward pass.
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if (run.steps + 1) % EVALUATE_EVERY == 0:
            validation_loss = evaluate(model)
            state["best"] = min(state["best"], validation_loss)
            print(f"step {run.steps + 1}: validation loss {validation_loss}")
        run.step()

print(f"best validation loss: {state['best']}")
