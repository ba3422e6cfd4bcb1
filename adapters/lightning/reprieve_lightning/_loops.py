"""Lightning's safe points. All use of the private API of its loops is here.

Lightning's own restart logic guesses from counters where it was stopped, and loses a validation, an
epoch's end or a scheduler step at some positions. So it is never told that it is restarting. There
are two positions, and the loops are put back at the one that was saved:

- after a batch, with its validation and plateau step (`on_advance_end`) still to come;
- between two epochs.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

from reprieve.errors import SettingError
from reprieve.pytorch import framework
from reprieve.pytorch.framework import HostedRun
from reprieve.util.patching import patched, skip
from reprieve_lightning._exhausted_loader import Lapped
from reprieve_lightning._state import PER_RANK, TrainerState

Plain = Callable[..., Any]


class Fit:
    """One guarded call of `Trainer.fit`."""

    def __init__(self, trainer: Any, callback: object, settings: Mapping[str, Any]) -> None:
        self._callback = callback
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._state = TrainerState(trainer, self._place)
        self._run = HostedRun(
            {"trainer": self._state},
            settings,
            trained=self._state.trained,
            total=lambda: trainer.estimated_stepping_batches,
            per_rank=PER_RANK,
            started_peers=bool(getattr(trainer.strategy.launcher, "procs", None)),
        )
        self._patches = contextlib.ExitStack()
        self._placed = False  # the loops have been put where they were saved
        self._in_epoch = False
        self._continuing = False  # the saved epoch has yet to be taken up
        self._validation_due = False  # after the batch that was saved
        self._owed = False  # the run was stopped, so its closing hooks have yet to be called
        self._iterated = False  # the data fetcher is ready for the coming epoch
        self._loaded_at: int | None = None  # the epoch in which the loaders were made
        self._loaders: list[Any] = []
        self._unwrap: Callable[[], None] = skip
        self._batches_seen = 0
        self._automatic = True
        self._even: dict[object, bool] = {}

    @staticmethod
    def is_tuning(trainer: Any) -> bool:
        for callback in trainer.callbacks:
            if {"LearningRateFinder", "BatchSizeFinder"} & {
                k.__name__ for k in type(callback).__mro__
            }:
                if not callback._early_exit:
                    raise SettingError(
                        f"{type(callback).__name__} runs the loop inside fit, which cannot be "
                        "resumed; use Tuner beforehand instead"
                    )
                return True
        return False

    def attach(self) -> None:
        trainer, enter = self._trainer, self._patches.enter_context
        enter(patched(trainer._signal_connector, register_signal_handlers=skip))
        enter(patched(trainer, _run_stage=self._run_stage, _run_sanity_check=self._sanity_check))
        enter(
            patched(
                trainer._checkpoint_connector,
                resume_start=self._resume_start,
                restore_lr_schedulers=self._restore_schedules,
            )
        )
        enter(
            patched(
                self._loop,
                setup_data=self._set_up_data,
                _load_combined_loader_states=self._wrap_loaders,
                on_run_start=self._start_training,
                on_advance_start=self._start_epoch,
                on_advance_end=self._end_epoch,
            )
        )
        enter(
            patched(
                self._epoch_loop,
                reset=lambda plain: None if self._continuing else plain(),
                on_run_start=self._start_batches,
                on_advance_end=self._after_batch,
                _on_before_fetch=self._before_fetch,
                _broadcast_sigterm_tensor=skip,
            )
        )
        enter(
            patched(
                self._epoch_loop.val_loop, run=self._validate, _evaluation_step=self._validate_batch
            )
        )
        # At its limit the loop would not be entered, though the last epoch has not been seen out.
        kind = type(self._loop)
        overrides = {
            "done": property(lambda loop: not self._continuing and kind.done.fget(loop)),
            "skip": property(lambda loop: not self._owed and kind.skip.fget(loop)),
        }
        self._loop.__class__ = type(kind.__name__, (kind,), overrides)
        self._patches.callback(setattr, self._loop, "__class__", kind)

    def detach(self, error: BaseException | None) -> None:
        with self._patches:
            self._patches.callback(self._unwrap)
            self._run.close(error)

    def _resume_start(self, plain: Plain, *arguments: Any, **options: Any) -> None:
        self._state.divert_checkpoints()
        self._run.open()
        if self._state.saved is None:
            plain(*arguments, **options)  # the user's ckpt_path, if any
        else:
            plain(None)
            self._state.hand_to_lightning()

    def _restore_schedules(self, plain: Plain) -> None:
        if self._run.resized:
            self._state.rescale_schedules(plain)
        else:
            plain()

    def _run_stage(self, plain: Plain) -> None:
        # Lightning spends microseconds on each hook of each callback, and ours has no more to do.
        callbacks = self._trainer.callbacks
        place = callbacks.index(self._callback)
        self._patches.callback(callbacks.insert, place, callbacks.pop(place))
        try:
            self._run.settle()
            if self._state.saved is not None:
                self._take_place(self._state.saved["place"])
            plain()
        except BaseException as error:
            self.detach(error)
            raise
        self.detach(None)

    def _place(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop
        accumulating = self._in_epoch and self._epoch_loop._should_accumulate()
        return {
            "counters": loop.state_dict(),
            "in_epoch": self._in_epoch,
            "validation_due": self._in_epoch
            and bool(self._epoch_loop._should_check_val_fx(loop._data_fetcher)),
            "loaded_at": self._loaded_at,
            "should_stop": trainer.should_stop,
            "limits": (loop.max_epochs, loop.max_steps),
            # A callback may set this at the start of an epoch.
            "accumulate": trainer.accumulate_grad_batches,
            # Under manual optimization only the user knows when gradients are spent.
            "gradients_pending": accumulating or not self._automatic,
        }

    def _take_place(self, place: Mapping[str, Any]) -> None:
        trainer, loop = self._trainer, self._loop
        if loop._data_fetcher is not None:
            # `estimated_stepping_batches` had the loaders made, when the epoch was not yet known.
            loop._data_fetcher.teardown()
            loop._combined_loader = loop._data_fetcher = None
        self._placed = True
        loop.load_state_dict(place["counters"])
        for each in (
            loop,
            self._epoch_loop,
            self._epoch_loop.val_loop,
            *self._optimization_loops(),
        ):
            each._restarting = each._loaded_from_state_dict = each._resuming_from_checkpoint = False
        self._continuing = self._in_epoch = place["in_epoch"]
        self._validation_due = place.get("validation_due", False)
        self._owed = not self._run.finished
        limits = zip((loop.max_epochs, loop.max_steps), place["limits"], strict=True)
        grown = self._run.finished and any(0 <= old < new or new < 0 <= old for new, old in limits)
        trainer.should_stop = place["should_stop"] and not grown
        every, made = trainer.reload_dataloaders_every_n_epochs, place["loaded_at"]
        if self._in_epoch or not every or trainer.current_epoch - made < every:
            self._loaded_at = made
        self._state.restore_metrics()

    def _optimization_loops(self) -> tuple[Any, Any]:
        return self._epoch_loop.automatic_optimization, self._epoch_loop.manual_optimization

    def _sanity_check(self, plain: Plain) -> None:
        if self._state.saved is None:
            plain()

    def _start_training(self, plain: Plain) -> None:
        self._automatic = self._trainer.lightning_module.automatic_optimization
        plain()
        if (saved := self._state.saved) is not None:
            self._run.resume()
            if self._in_epoch:
                self._trainer.accumulate_grad_batches = saved["place"]["accumulate"]
        self._state.begin()

    def _start_epoch(self, plain: Plain) -> None:
        self._run.begin_epoch()
        self._in_epoch = True
        if not self._continuing:
            plain()
        elif bar := self._trainer.progress_bar_callback:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def _start_batches(self, plain: Plain, fetcher: Any) -> None:
        # This is how Lightning is told not to start a second pass over loaders that are new.
        self._loop._resuming_from_checkpoint |= self._iterated
        if self._continuing and self._run.resized:
            self._recount()
        plain(fetcher)
        self._iterated = False
        self._batches_seen = self._epoch_loop.batch_progress.total.completed
        if self._continuing:
            self._continuing = False
            with patched(self._epoch_loop, _should_check_val_fx=self._is_validation_owed):
                self._epoch_loop.on_advance_end(fetcher)

    def _is_validation_owed(self, plain: Plain, fetcher: Any) -> bool:
        if not self._run.resized:
            return bool(plain(fetcher))
        # The batch's new index says nothing, unless it has become the last.
        return self._validation_due or (
            self._epoch_loop.batch_progress.is_last_batch and plain(fetcher)
        )

    def _recount(self) -> None:
        """On another world size, the epoch has another number of batches."""
        progress, total = self._epoch_loop.batch_progress, self._trainer.num_training_batches
        drawn = min(total, max(framework.position(loader)[0] for loader in self._loaders))
        if progress.is_last_batch and total < math.inf:
            drawn = total
        progress.is_last_batch |= drawn == total
        for name in ("ready", "started", "processed", "completed"):
            setattr(progress.current, name, drawn)

    def _before_fetch(self, plain: Plain) -> None:
        # With no length to go by, Lightning reads one batch ahead to see the end coming.
        fetcher = self._loop._data_fetcher
        if fetcher.length is None and hasattr(fetcher, "prefetch_batches"):
            self._run.hold_position()
        plain()

    def _after_batch(self, plain: Plain, fetcher: Any) -> None:
        loop = self._epoch_loop
        if fetcher.done:
            self._run.release_position()  # nothing is left to read again
        before, self._batches_seen = self._batches_seen, loop.batch_progress.total.completed
        if before != self._batches_seen and not (self._automatic and loop._should_accumulate()):
            self._run.step()
        plain(fetcher)

    def _validate(self, plain: Plain) -> Any:
        with self._run.evaluation(timed=not self._trainer.sanity_checking):
            return plain()

    def _validate_batch(self, plain: Plain, *arguments: Any) -> None:
        trainer = self._trainer
        # These are safe points only if all ranks have as many of them.
        key = trainer.sanity_checking, self._epoch_loop.val_loop._last_val_dl_reload_epoch
        if key not in self._even:
            counts = self._epoch_loop.val_loop.max_batches
            known = trainer.world_size == 1 or math.inf not in counts
            self._even[key] = self._run.all_equal([known, counts]) and known
        if self._even[key]:
            self._run.pause_in_evaluation()
        plain(*arguments)

    def _end_epoch(self, plain: Plain) -> None:
        plain()
        self._in_epoch = False
        self._loop._combined_loader.flattened = self._loaders  # none is lapped any more
        self._run.end_epoch()
        self._run.pause()

    def _set_up_data(self, plain: Plain) -> None:
        before = self._loop._combined_loader
        if before is not None and self._loop._should_reload_train_dl:
            self._unwrap()
            self._loaded_at = None
        plain()
        if self._loaded_at is not None:
            self._loop._last_train_dl_reload_epoch = self._loaded_at

    def _wrap_loaders(self, plain: Plain) -> None:
        plain()
        if self._state.saved is not None and not self._placed:
            return
        combined, epoch = self._loop._combined_loader, self._trainer.current_epoch
        originals = combined.flattened
        self._loaded_at = epoch if self._loaded_at is None else self._loaded_at
        names = [f"train {index} from epoch {self._loaded_at}" for index in range(len(originals))]
        self._run.forget_loaders(but=names)
        loaders: list[Any] = [
            self._run.loader(*pair, epoch) for pair in zip(originals, names, strict=True)
        ]
        self._loaders = loaders
        if self._continuing:
            over = self._epoch_loop.batch_progress.is_last_batch
            cycles = combined._mode == "max_size_cycle"
            loaders = [
                Lapped(loader, cycles=cycles, over=over)
                if over or framework.passes_done(loader)
                else loader
                for loader in loaders
            ]
        combined.flattened = loaders
        self._unwrap = lambda: setattr(combined, "flattened", originals)
        self._iterated = True
