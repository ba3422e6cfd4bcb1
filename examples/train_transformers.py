"""Trains a tiny GPT-2 with the Trainer. The call to `attach` is all that Reprieve needs.

Stop the script in any way, and run it again to resume it.
"""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from reprieve_transformers import attach

if __name__ == "__main__":
    set_seed(0)
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()[: 512 * 32])).view(512, 32)
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    arguments = TrainingArguments(
        "runs/transformers-output", num_train_epochs=2, learning_rate=3e-3, save_strategy="no"
    )
    data = [{"input_ids": row, "labels": row} for row in text]
    trainer = Trainer(model, arguments, train_dataset=data)
    attach(trainer, "runs/transformers")
    trainer.train()
    print("weights:", sum(p.double().sum().item() for p in model.parameters()))
