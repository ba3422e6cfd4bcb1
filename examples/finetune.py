"""Fine-tunes distilgpt2 on the sources of Python's standard library, through any adapter.

    pip install datasets
    reprieve submit --nodes 2 --time 1h -- python examples/finetune.py runs/gpt --adapter lightning
    reprieve export runs/gpt tuned/model.safetensors --key model/net

Only the Lightning adapter needs `--key`. Put the model's config.json next to the exported file, and
`AutoModelForCausalLM.from_pretrained("tuned")` loads the tuned model.
"""

import argparse
import os
import sysconfig
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
import transformers
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH, LENGTH, RATE = 2, 64, 5e-5


def text(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def blocks(files):
        for file in files:
            ids = tokenizer(Path(file).read_text()[:20_000], verbose=False)["input_ids"]
            for start in range(0, len(ids) - LENGTH, LENGTH):
                yield dict.fromkeys(["input_ids", "labels"], ids[start : start + LENGTH])

    files = {"files": sorted(map(str, Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py")))}
    if options.stream:
        data = datasets.IterableDataset.from_generator(blocks, gen_kwargs=files)
        return data.shuffle(seed=0, buffer_size=100).with_format("torch")
    return datasets.Dataset.from_list(list(blocks(**files))).with_format("torch")


def own_part(data):
    """Return a loader for this rank's part of the data, where the framework does not split it."""
    if isinstance(data, datasets.IterableDataset):
        return DataLoader(split_dataset_by_node(data, RANK, RANKS), BATCH)
    return DataLoader(data, BATCH, sampler=DistributedSampler(data, RANKS, RANK))


def with_torch(model, data, options):
    from reprieve_torch import guard

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    model.to(device)
    if RANKS > 1:
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    with guard(options.directory, {"model": model, "optimizer": optimizer}) as run:
        for batch in run.loader(own_part(data)).cycle(steps=options.steps):
            model(**{name: ids.to(device) for name, ids in batch.items()}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.step()


def with_lightning(model, data, options):
    import lightning

    from reprieve_lightning import ReprieveCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), RATE)

    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        max_steps=options.steps,
        devices=devices,
        num_nodes=RANKS // devices,
        logger=False,
        enable_checkpointing=False,
        callbacks=[ReprieveCallback(options.directory)],
    )
    trainer.fit(Module(), own_part(data))


def with_accelerate(model, data, options):
    from accelerate import Accelerator

    from reprieve_accelerate import guard

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), RATE),
        DataLoader(data, BATCH, shuffle=not options.stream),
    )
    with guard(options.directory, accelerator=accelerator) as run:
        for batch in run.loader(loader).cycle(steps=options.steps):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            run.step()


def with_transformers(model, data, options):
    from reprieve_transformers import attach

    arguments = transformers.TrainingArguments(
        f"{options.directory}-output",
        max_steps=options.steps,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    attach(transformers.Trainer(model, arguments, train_dataset=data), options.directory).train()


ADAPTERS = {
    "torch": with_torch,
    "lightning": with_lightning,
    "accelerate": with_accelerate,
    "transformers": with_transformers,
}


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("--adapter", choices=ADAPTERS, default="torch")
    parser.add_argument("--stream", action="store_true", help="and not a map-style set")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args(words)
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).train()
    ADAPTERS[options.adapter](model, text(options), options)


if __name__ == "__main__":
    main()
