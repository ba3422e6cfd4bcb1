"""A tiny GPT-2 on noisy tokens, under the Trainer of transformers."""

import random
import warnings

import torch
import transformers
from torch.utils.data import Dataset, IterableDataset

from reprieve_transformers import attach
from training import EPOCHS, digest, note, trap, world_size


class Tokens(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.size > 0:
            raise IndexError
        tokens = (torch.randint(5, (8,)) + index + random.randrange(3)) % 32
        return {"input_ids": tokens, "labels": tokens}


class TokenFlow(IterableDataset):
    def __iter__(self):
        return (Tokens(0)[index] for index in range(20 * world_size()))


def train(
    directory,
    *,
    workers=0,
    stop_in=None,
    to_group=None,
    epochs=EPOCHS,
    each=lambda trainer: None,
    passing=None,
    lora=False,
    stream=False,
    patience=None,
    arguments=None,
    resume=None,
    **settings,
):
    """Train, and return a digest of the result. `arguments` holds further TrainingArguments."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(3)
    passing = passing or trap(stop_in, to_group)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )
    if lora:
        import peft

        config = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)

    class Witness(transformers.TrainerCallback):
        """Writes each epoch and log entry to the trace, and has state of its own to save."""

        def __init__(self):
            self.counts = {"batch": 0, "validation": 0}

        def tick(self, place):
            self.counts[place] += 1
            passing(place, self.counts[place])

        def on_epoch_begin(self, args, state, control, **_):
            note(directory, "epoch begin", state.global_step)

        def on_epoch_end(self, args, state, control, **_):
            note(directory, "epoch end", state.global_step, state.epoch)
            passing("epoch end", round(state.epoch) - 1)

        def on_log(self, args, state, control, logs, **_):
            timeless = {
                key: value
                for key, value in logs.items()
                if "second" not in key and "time" not in key
            }
            if "train_loss" not in logs:
                note(directory, "log", state.global_step, timeless)

        def state_dict(self):
            return self.counts

        def load_state_dict(self, state):
            self.counts = state

    witness = Witness()

    class Subclass(transformers.Trainer):
        def compute_loss(self, model, inputs, *more, **options):
            if model.training:
                each(self)
                note(directory, digest(inputs["input_ids"]))
            witness.tick("batch" if model.training else "validation")
            return super().compute_loss(model, inputs, *more, **options)

    options = {
        "output_dir": f"{directory}.output",
        "use_cpu": True,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": epochs,
        "learning_rate": 0.01,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "dataloader_num_workers": workers,
        "disable_tqdm": True,
        "report_to": "none",
    } | (arguments or {})
    callbacks = [witness]
    if patience:
        callbacks.append(transformers.EarlyStoppingCallback(patience, 10))
    trainer = Subclass(
        model,
        transformers.TrainingArguments(**options),
        train_dataset=TokenFlow() if stream else Tokens(20 * world_size()),
        eval_dataset=Tokens(12 * world_size()),
        callbacks=callbacks,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    result = attach(trainer, directory, **settings).train(resume)
    state = trainer.state
    history = [entry.get("loss", entry.get("eval_loss")) for entry in state.log_history]
    outcome = result.global_step, result.training_loss, state.best_global_step, state.total_flos
    return digest(
        model.state_dict(), trainer.optimizer.state_dict(), history, outcome, witness.counts
    )
