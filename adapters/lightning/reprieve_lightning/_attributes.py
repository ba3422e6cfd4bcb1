"""Plain attributes that a module changes while it trains.

Lightning tells users to collect an epoch's outputs in a list on the module, and saves no such list.
Only what has changed is saved, so that a setting edited between attempts takes effect.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from reprieve.errors import ReprieveError
from reprieve.pytorch.state.encode import Encoder
from reprieve.util.log import log

_UNSAVEABLE = object()


def _signature(value: Any) -> object:
    encoder = Encoder()
    try:
        return encoder.encode(value, ()), [key for key in encoder.names if len(key) > 1]
    except ReprieveError:
        return _UNSAVEABLE


class Attributes:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._first = self._public()  # kept alive, so that no tensor's address is reused
        self._signatures = {name: _signature(value) for name, value in self._first.items()}

    def _public(self) -> dict[str, Any]:
        found = vars(self._module).items()
        return {
            k: v for k, v in found if not k.startswith("_") and k != "training" and not callable(v)
        }

    def changed(self) -> dict[str, Any]:
        changed = {}
        for name, value in self._public().items():
            signature = _signature(value)
            if signature == self._signatures.get(name):
                continue
            if signature is _UNSAVEABLE:
                self._signatures[name] = signature
                log.warning(
                    "the module's attribute %r has changed, and holds what cannot be saved; if a "
                    "resume needs it, keep its contents through on_save_checkpoint",
                    name,
                )
            else:
                changed[name] = value
                self._signatures.pop(name, None)  # from now on, also if it changes back
        return changed

    def restore(self, saved: Mapping[str, Any]) -> None:
        vars(self._module).update(saved)
        self._signatures = {k: v for k, v in self._signatures.items() if k not in saved}
