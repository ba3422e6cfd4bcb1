"""Loaders from Lightning Fabric's `setup_dataloaders`. All use of its private API is here.

Fabric's wrapper counts its own passes to set the sampler's epoch, and that count starts again in
every attempt. So the loader inside it is read, and only the move to the device is kept.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Generator
from typing import Any

from reprieve.pytorch.data.source import Layer, Source


def is_set_up(loader: object) -> bool:
    return type(loader).__name__ == "_FabricDataLoader"


def inner(loader: Any) -> Any:
    return loader._dataloader


class FabricSource(Layer):
    KIND = "FabricSource"

    def __init__(self, loader: Any, inner: Source) -> None:
        super().__init__(inner)
        self._device = loader.device
        self._move = sys.modules[type(loader).__module__].move_data_to_device

    def batches(self, number: int, start: int) -> Generator[Any]:
        with contextlib.closing(self.inner.batches(number, start)) as batches:
            for batch in batches:
                yield batch if self._device is None else self._move(batch, self._device)
