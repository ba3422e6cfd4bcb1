"""Recurrent state: an LSTM whose hidden state goes from each batch to the next.

    python examples/recipes/recurrent.py

Stop the script in any way, and run the same command again to resume it.
"""

from pathlib import Path

import torch
from torch import nn

from reprieve_torch import guard

EPOCHS, LOG_EVERY, COLUMNS, LENGTH, WIDTH = 3, 4, 8, 16, 32


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(256, WIDTH), nn.Dropout(0.1))
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, x, hidden):
        output, hidden = self.lstm(self.embed(x), hidden)
        return self.head(output), hidden


# Each column is one stretch of the text, and each batch goes on where the one before it ended.
text = torch.tensor(list(Path(__file__).read_bytes()))
columns = text[: COLUMNS * (12 * LENGTH + 1)].view(COLUMNS, -1).T

torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

state = {"model": model, "optimizer": optimizer, "hidden": None, "total_loss": 0.0}
with guard("runs/recurrent", state) as run:
    starts = run.loader(range(0, len(columns) - 1, LENGTH))
    for epoch in run.epochs(EPOCHS):
        # A resume comes through here too, and must keep what it has restored.
        if not run.mid_epoch:
            state["hidden"], state["total_loss"] = None, 0.0
        for count, start in starts.enumerate(1):
            window = columns[start : start + LENGTH + 1]
            logits, hidden = model(window[:-1], state["hidden"])
            loss = nn.functional.cross_entropy(logits.mT, window[1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            state["hidden"] = tuple(each.detach() for each in hidden)
            state["total_loss"] += loss.item()
            if count % LOG_EVERY == 0:
                print(f"epoch {epoch}, batch {count}: mean loss {state['total_loss'] / count}")
            run.step()

print(f"mean loss of the last epoch: {state['total_loss'] / len(starts)}")
