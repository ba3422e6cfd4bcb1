"""All use of Accelerate's private API in this adapter."""

from __future__ import annotations

from typing import Any


def prepared_objects(accelerator: Any) -> dict[str, list[Any]]:
    """Return what an Accelerator has prepared or registered, by role. The roles are stored keys."""
    return {
        "model": accelerator._models,
        "optimizer": [wrapper.optimizer for wrapper in accelerator._optimizers],
        "scheduler": [wrapper.scheduler for wrapper in accelerator._schedulers],
        "registered": accelerator._custom_objects,
    }
