"""What has been logged so far in an epoch. All use of the private API for metrics is here.

Lightning saves none of it, so after its own resume an epoch's mean covers only part of the epoch,
and a scheduler or a ModelCheckpoint that watches it decides differently.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch

from reprieve.util.log import log

_SHOWN = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_META = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)


def _each_tensor(value: Any, change: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _each_tensor(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each_tensor(item, change) for item in value)
    return value


def _metric_state(metric: Any) -> dict[str, Any]:
    state = {}
    for name in (*metric._defaults, "_update_count", "_forward_cache"):
        value = getattr(metric, name)
        # Copied, as a validation that is under way adds to them in place.
        state[name] = value.detach().clone() if isinstance(value, torch.Tensor) else value
    return state


def _torchmetrics(module: Any) -> dict[str, Any]:
    kind = sys.modules["torchmetrics"].Metric
    return {name: part for name, part in module.named_modules() if isinstance(part, kind)}


def capture(trainer: Any) -> dict[str, Any]:
    connector = trainer._logger_connector
    results = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if not result.has_reset:
            meta, sync = result.meta, result.meta.sync
            results[key] = {
                "meta": {name: getattr(meta, name) for name in _META},
                "reduce_fx": meta.reduce_fx.__name__,
                "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
                "own_group": sync.group is not None,
                "is_tensor": result.is_tensor,
                "state": _metric_state(result),
            }
    metrics = _torchmetrics(trainer.lightning_module)
    return {
        "connector": {name: getattr(connector, name) for name in (*_SHOWN, "_first_loop_iter")},
        "alone": trainer.world_size == 1,
        "results": results,
        "torchmetrics": {name: _metric_state(metric) for name, metric in metrics.items()},
    }


def restore(trainer: Any, saved: Mapping[str, Any]) -> None:
    module, results = trainer.lightning_module, trainer.fit_loop.epoch_loop._results

    def fill(target: Any, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            # Each its own tensor: two metrics that began equal are updated apart.
            setattr(target, name, _each_tensor(value, lambda t: t.to(module.device, copy=True)))

    fill(trainer._logger_connector, saved["connector"])
    for name, metric in _torchmetrics(module).items():
        fill(metric, saved["torchmetrics"].get(name, {}))

    kinds = sys.modules[type(results).__module__]
    alone = trainer.world_size == 1
    if saved.get("alone") and not alone and saved["results"]:
        # One process keeps no note of sync_dist, and Lightning refuses a value that changes it.
        log.warning("the job has grown from one process, so this epoch's logged values are partial")
        return
    for key, entry in saved["results"].items():
        if entry["own_group"]:
            log.warning(
                "%s is synced over a group of its own, so this epoch's value is partial", key
            )
            continue
        meta = kinds._Metadata(**entry["meta"], reduce_fx=entry["reduce_fx"])
        meta.sync = kinds._Sync(fn=trainer.strategy.reduce, **entry["sync"])
        meta.sync.should &= not alone
        results[key] = result = kinds._ResultMetric(meta, entry["is_tensor"])
        fill(result, entry["state"])
        if not entry["is_tensor"]:
            result.value = module.get_submodule(meta.metric_attribute)
