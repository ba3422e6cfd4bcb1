"""The Trainer's safe points and state. All use of its private API is here.

After each optimizer step, and at the end of each epoch, the Trainer calls one method that logs,
evaluates and saves as needed. A checkpoint is taken just before that call or inside its evaluation,
and a resume begins by making the call.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from reprieve.pytorch import framework
from reprieve.pytorch.data.source import length_of
from reprieve.pytorch.framework import HostedRun
from reprieve.pytorch.state.objects import is_stateful
from reprieve.util.patching import patched, skip

Plain = Callable[..., Any]

# The rest of TrainerState follows from the arguments, which may have changed.
_HISTORY = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_TOTALS = (
    *("_total_loss_scalar", "_globalstep_last_logged", "current_flos"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)


class Training:
    """One guarded call of `Trainer.train`."""

    _run: HostedRun

    def __init__(self, trainer: Any, settings: Mapping[str, Any]) -> None:
        self._trainer, self._settings = trainer, settings
        self._patches = contextlib.ExitStack()
        self._own_schedule = trainer.lr_scheduler is None  # the Trainer will make one
        self._saved: dict[str, Any] | None = None  # what was loaded, until the loop has got there
        self._loader: Any = None
        self._epoch = 0
        self._begun = False  # whether that epoch has been
        self._call: str | None = None  # the call that is due or under way: "step" or "epoch"
        self._shown: dict[str, Any] = {"grad_norm": None, "learning_rate": None}
        self._last_step: int | None = None  # None until the loop starts
        self._coming = 0  # the epoch that the Trainer's loop will come to next
        self._began = time.time()
        # Once the world size has changed: the steps taken, less those that this size would have.
        self._surplus: int | None = None
        self._earlier_s = 0.0  # what earlier attempts took, for the Trainer's figures of speed

    def __enter__(self) -> None:
        trainer, enter = self._trainer, self._patches.enter_context
        with contextlib.ExitStack() as undo:
            undo.push(self._patches)
            enter(
                patched(
                    trainer,
                    set_initial_training_values=self._note_geometry,
                    _prepare_for_training=self._prepare,
                    _run_epoch=self._run_epochs,
                    _maybe_log_save_evaluate=self._log_save_evaluate,
                    _evaluate=self._evaluate,
                    _finalize_training=self._finalize,
                    get_resumed_dataloader=self._skip_batches,
                )
            )
            handler = trainer.callback_handler
            enter(patched(handler, on_epoch_begin=self._begin, on_prediction_step=self._predicted))
            undo.pop_all()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._patches:
            if hasattr(self, "_run"):
                self._run.close(error)

    def _prepare(self, plain: Plain, *arguments: Any, **options: Any) -> Any:
        prepared, trainer = plain(*arguments, **options), self._trainer
        state = {
            "model": trainer.model,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "trainer": self,
        }
        self._run = HostedRun(
            state, self._settings, total=lambda: trainer.state.max_steps, per_rank=["trainer"]
        )
        self._run.open()
        for name, value in self._saved["history"].items() if self._saved else ():
            setattr(trainer.state, name, value)
        return prepared

    def _callbacks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            name = type(callback).__name__
            while name in found:
                name += "+"
            found[name] = callback
        return found

    def state_dict(self) -> dict[str, Any] | None:
        if self._last_step is None:
            return self._saved
        trainer = self._trainer
        callbacks = {}
        for name, callback in self._callbacks().items():
            if is_stateful(callback):
                callbacks[name] = callback.state_dict()
            elif callable(getattr(callback, "state", None)):  # an ExportableState
                callbacks[name] = callback.state()["attributes"]
        return {
            "epoch": self._epoch,
            "begun": self._begun,
            "call": self._call,
            "shown": self._shown,
            "max_steps": trainer.state.max_steps,
            "surplus": self._surplus,
            "seconds": self._earlier_s + time.time() - self._began,
            "history": {name: getattr(trainer.state, name) for name in _HISTORY},
            "totals": {name: getattr(trainer, name) for name in _TOTALS},
            "loss": trainer._tr_loss,
            "control": dict(vars(trainer.control)),
            "callbacks": callbacks,
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._saved = state

    def _take_place(self, saved: Mapping[str, Any]) -> None:
        """After `on_train_begin`, where the Trainer and its callbacks reset these."""
        trainer = self._trainer
        self._epoch, self._begun, self._call = saved["epoch"], saved["begun"], saved["call"]
        self._shown, self._earlier_s = saved["shown"], saved["seconds"]
        vars(trainer).update(saved["totals"])
        trainer._tr_loss.copy_(saved["loss"])
        vars(trainer.control).update(saved["control"])
        self._surplus = saved.get("surplus")
        if self._run.resized:
            self._recount()
        if trainer.args.max_steps <= 0:
            trainer.state.max_steps += self._surplus or 0
        if trainer.state.max_steps > max(saved["max_steps"], trainer.state.global_step):
            trainer.control.should_training_stop = False
        for name, callback in self._callbacks().items():
            if name in saved["callbacks"] and is_stateful(callback):
                callback.load_state_dict(saved["callbacks"][name])
            else:
                vars(callback).update(saved["callbacks"].get(name, {}))
        self._last_step, self._saved = trainer.state.global_step, None
        self._run.resume()

    def _recount(self) -> None:
        """An epoch now has another number of steps, and the Trainer counts as if it always had."""
        trainer, (per_epoch, batches, loader) = self._trainer, self._geometry
        due = self._epoch * per_epoch
        if self._begun:
            self._loader = self._run.loader(loader, "train", self._epoch)
            drawn, is_open = framework.position(self._loader)
            window = trainer.args.gradient_accumulation_steps
            if not is_open:
                due += per_epoch
            elif batches is None:
                due += drawn // window
            else:
                due += per_epoch - math.ceil((batches - drawn) / window)
        self._surplus = trainer.state.global_step - due
        # The schedule has been made for the new number, so it goes on from the same share of that.
        if trainer.args.max_steps <= 0 and self._own_schedule:
            trainer.lr_scheduler.last_epoch = due

    def _note_geometry(self, plain: Plain, args: Any, loader: Any, *more: Any) -> Any:
        values = plain(args, loader, *more)
        self._geometry = values[1], length_of(loader), loader  # an epoch's steps, and its batches
        return values

    def _begin(self, plain: Plain, args: Any, state: Any, control: Any) -> Any:
        saved = self._saved
        if saved is not None:
            # The Trainer counts from the first epoch. Those that are done go by in silence.
            if self._coming < saved["epoch"] and self._coming + 1 < state.num_train_epochs:
                return control
            self._take_place(saved)
            if self._begun or self._is_over(self._coming):
                return control
        return plain(args, state, control)

    def _is_over(self, epoch: int) -> bool:
        stopped = self._trainer.control.should_training_stop and self._call is None
        return bool(stopped or epoch < self._epoch)

    def _run_epochs(self, plain: Plain, **given: Any) -> None:
        trainer = self._trainer
        self._run_epoch(plain, **given)
        # With max_steps, epochs that were shorter on another world size leave too few of them.
        if self._surplus is None or self._coming < trainer.state.num_train_epochs:
            return
        while trainer.state.global_step < trainer.args.max_steps:
            epoch = max(self._coming, self._epoch)
            if self._is_over(epoch):
                return
            if not self._begun:
                handler = trainer.callback_handler
                trainer.control = handler.on_epoch_begin(
                    trainer.args, trainer.state, trainer.control
                )
            self._run_epoch(plain, **given | {"epoch": epoch})

    def _run_epoch(self, plain: Plain, **given: Any) -> None:
        trainer, epoch = self._trainer, given["epoch"]
        self._coming = epoch + 1
        if self._saved is not None or (self._last_step is not None and self._is_over(epoch)):
            return
        if self._loader is None:
            self._loader = self._run.loader(given["train_dataloader"], "train", epoch)
        continuing, self._epoch, self._begun = self._begun, epoch, True
        self._last_step = trainer.state.global_step
        self._run.begin_epoch()
        if continuing:
            self._continue_epoch(plain, given)
        else:
            plain(**given | {"train_dataloader": framework.draw_on(self._loader)})

        self._call = None
        # A run that ends at max_steps keeps its place, in case that grows.
        drawn, is_open = framework.position(self._loader)
        at_limit = trainer.state.global_step >= trainer.state.max_steps
        if not (at_limit and is_open and drawn < given["steps_in_epoch"]):
            self._epoch, self._begun = epoch + 1, False
            self._run.end_epoch()

    def _continue_epoch(self, plain: Plain, given: dict[str, Any]) -> None:
        trainer, call = self._trainer, self._call
        if call is not None:
            trainer._maybe_log_save_evaluate(
                trainer._tr_loss,
                None,
                *(given[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval")),
                given["start_time"],
                again=True,
            )
        if call == "epoch":
            return
        drawn, is_open = framework.position(self._loader)
        if drawn < given["steps_in_epoch"]:
            # On another world size this may fall inside a window, where the Trainer cannot start.
            drawn -= drawn % trainer.args.gradient_accumulation_steps
        ending = trainer.control.should_epoch_stop or trainer.control.should_training_stop
        resumed = {
            "train_dataloader": framework.draw_on(self._loader)
            if is_open and not ending
            else iter(()),
            # These make the Trainer count its batches from there.
            "resume_from_checkpoint": "",
            "epochs_trained": given["epoch"],
            "steps_trained_in_current_epoch": drawn,
        }
        args, ignoring = trainer.args, trainer.args.ignore_data_skip
        with patched(trainer, _load_rng_state=skip, get_resumed_dataloader=lambda _, it, n: it):
            args.ignore_data_skip = False
            try:
                plain(**given | resumed)
            finally:
                args.ignore_data_skip = ignoring

    @staticmethod
    def _skip_batches(plain: Plain, batches: Iterator[Any], count: int) -> Iterator[Any]:
        """For a first attempt that starts from one of the Trainer's own checkpoints."""
        return itertools.islice(batches, count, None)

    def _log_save_evaluate(
        self,
        plain: Plain,
        loss: Any,
        grad_norm: Any,
        *more: Any,
        learning_rate: Any = None,
        again: bool = False,
    ) -> None:
        step = self._trainer.state.global_step
        if step != self._last_step:
            self._last_step, self._call = step, "step"
            self._shown = {"grad_norm": grad_norm, "learning_rate": learning_rate}
            self._run.step()
        elif not again:
            self._call = "epoch"
        plain(loss, self._shown["grad_norm"], *more, learning_rate=self._shown["learning_rate"])

    def _evaluate(self, plain: Plain, *arguments: Any, **options: Any) -> Any:
        if self._last_step is None:  # eval_on_start
            return plain(*arguments, **options) if self._saved is None else {}
        with self._run.evaluation():
            return plain(*arguments, **options)

    def _predicted(self, plain: Plain, *arguments: Any, **options: Any) -> Any:
        # Every rank has as many of these, since each one gathers from all.
        control = plain(*arguments, **options)
        self._run.pause_in_evaluation()
        return control

    def _finalize(self, plain: Plain, trial: Any, samples: int, start_time: float) -> Any:
        # Before it, as it may swap the best weights in. A finished run goes through it again.
        self._run.close(None)
        return plain(trial, samples, start_time - self._earlier_s)
