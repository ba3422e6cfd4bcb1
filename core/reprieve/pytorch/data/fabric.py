"""The source for a loader from Lightning Fabric. Every use of Fabric's private API is here.

The wrapper that `setup_dataloaders` returns counts its passes to set the sampler's epoch, and that
count starts again in every attempt. So the loader inside the wrapper is read directly, and only the
wrapper's move to the device is kept.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Generator
from typing import Any

from reprieve.pytorch.data.source import Source, WrapperSource


def is_fabric_loader(loader: object) -> bool:
    return type(loader).__name__ == "_FabricDataLoader"


def unwrap(loader: Any) -> Any:
    return loader._dataloader


class FabricSource(WrapperSource):
    KIND = "FabricSource"  # Checkpoints store this name.

    def __init__(self, loader: Any, inner: Source) -> None:
        super().__init__(inner)
        self._device = loader.device
        # Fabric is installed under two package names, so the loader's own module is asked.
        self._move_to_device = sys.modules[type(loader).__module__].move_data_to_device

    def batches(self, pass_number: int, start: int) -> Generator[Any]:
        with contextlib.closing(self.inner.batches(pass_number, start)) as batches:
            for batch in batches:
                yield batch if self._device is None else self._move_to_device(batch, self._device)
