"""What a checkpoint holds of the Trainer, besides the model, the optimizer and the scheduler.

This module and `_loop.py` have all use of the Trainer's private API. Every key here is stored.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from reprieve.pytorch import framework

# The rest of TrainerState follows from the arguments, which the user may change between attempts.
_HISTORY = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
# The Trainer computes the logged and the returned loss and speed from these attributes.
_TOTALS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "current_flos",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)


def note_first_step(trainer: Any) -> None:
    """Record the step that training starts from, as transformers itself does from 5.19 on.

    An older version never reads it, but a newer one may resume this run, and needs it for the loss.
    """
    trainer._initial_global_step = trainer.state.global_step


def capture(trainer: Any, *, after_step: bool) -> dict[str, Any]:
    """Return the Trainer's state. `after_step` says that no batch has followed the last step."""
    callbacks = {}
    for name, callback in framework.by_class_name(trainer.callback_handler.callbacks).items():
        if framework.is_stateful(callback):
            callbacks[name] = callback.state_dict()
        elif callable(getattr(callback, "state", None)):  # It is an ExportableState.
            callbacks[name] = callback.state()["attributes"]
    return {
        "max_steps": trainer.state.max_steps,
        "history": {name: getattr(trainer.state, name) for name in _HISTORY},
        "totals": {name: getattr(trainer, name) for name in _TOTALS},
        "loss": trainer._tr_loss,
        "control": dict(vars(trainer.control)),
        "callbacks": callbacks,
        # Before 5.27, the Trainer takes no step when a stream ends inside a window of accumulation.
        # The gradients of those batches go into the first step of the next epoch.
        "gradients": {} if after_step else framework.capture_gradients(trainer.model),
    }


def restore_history(trainer: Any, saved: Mapping[str, Any]) -> None:
    """Restore the TrainerState. Call this before `on_train_begin`, where callbacks read it."""
    for name, value in saved["history"].items():
        setattr(trainer.state, name, value)


def restore_rest(trainer: Any, saved: Mapping[str, Any]) -> None:
    """Restore all but the TrainerState. Call this after `on_train_begin`.

    Until then, the Trainer and its callbacks would reset what is restored here.
    """
    vars(trainer).update(saved["totals"])
    trainer._tr_loss.copy_(saved["loss"])
    vars(trainer.control).update(saved["control"])
    framework.restore_gradients(trainer.model, saved.get("gradients", {}))
    for name, callback in framework.by_class_name(trainer.callback_handler.callbacks).items():
        if name not in saved["callbacks"]:
            continue
        if framework.is_stateful(callback):
            callback.load_state_dict(saved["callbacks"][name])
        else:
            vars(callback).update(saved["callbacks"][name])
