"""What an Accelerator has prepared. All use of its private API is here."""

from __future__ import annotations

from typing import Any


def prepared(accelerator: Any) -> dict[str, list[Any]]:
    return {
        "model": accelerator._models,
        "optimizer": [wrapper.optimizer for wrapper in accelerator._optimizers],
        "scheduler": [wrapper.scheduler for wrapper in accelerator._schedulers],
        "registered": accelerator._custom_objects,
    }
