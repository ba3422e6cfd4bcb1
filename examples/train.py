"""Trains a small transformer to predict Python source, one byte at a time.

    python examples/train.py runs/example
    torchrun --standalone --nproc-per-node 2 examples/train.py runs/example-2
    sbatch examples/train.sbatch

Stop the script in any way, and run the same command again to resume it.
"""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import reprieve
from reprieve_torch import guard

CONTEXT, WIDTH = 48, 64


class Windows(Dataset):
    """Windows of the text. Each is shifted by a random offset, which a resume has to repeat."""

    def __init__(self, text):
        self.text = torch.tensor(list(text))

    def __len__(self):
        return len(self.text) // CONTEXT - 2

    def __getitem__(self, index):
        start = index * CONTEXT + int(torch.randint(CONTEXT, ()))
        return self.text[start : start + CONTEXT], self.text[start + 1 : start + CONTEXT + 1]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        return self.head(self.layer(self.embed(x) + self.position, mask, is_causal=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="the run's folder")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    # This sets the variables that init_process_group reads, under torchrun, srun and mpirun alike.
    job = reprieve.Job.current().export()
    if options.device == "cuda":
        torch.cuda.set_device(job.local_rank)
    torch.manual_seed(job.rank)
    model = Transformer().to(options.device)
    if job.world_size > 1:
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)
    data = Windows(Path(argparse.__file__).read_bytes())
    sampler = DistributedSampler(data, job.world_size, job.rank)
    loader = DataLoader(data, batch_size=16, sampler=sampler)
    metrics = {"loss": None}

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "metrics": metrics}
    with guard(options.directory, state) as run:
        loader = run.loader(loader)
        for epoch in run.epochs(options.epochs):
            for x, y in loader:
                logits = model(x.to(options.device))
                loss = nn.functional.cross_entropy(logits.mT, y.to(options.device))
                loss.backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                metrics["loss"] = loss.detach()
                run.step()
            if job.rank == 0:
                print(f"epoch {epoch}: step {run.steps}, loss {metrics['loss']:.4f}", flush=True)

    if job.rank == 0:
        weights = torch.cat([p.detach().flatten() for p in model.parameters()]).view(torch.uint8)
        print("weights:", hashlib.sha256(bytes(weights.tolist())).hexdigest()[:32])
    if job.world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
