"""Trains a small model with Lightning. The callback is all that Reprieve needs.

Stop the script in any way, and run it again to resume it.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from reprieve_lightning import ReprieveCallback


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    L.seed_everything(0)
    x = torch.randn(1024, 8)
    loader = DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), 16, shuffle=True)
    model = Regression()
    trainer = L.Trainer(
        max_epochs=3, default_root_dir="runs", callbacks=[ReprieveCallback("runs/lightning")]
    )
    trainer.fit(model, loader)
    print("weights:", sum(p.double().sum().item() for p in model.parameters()))
