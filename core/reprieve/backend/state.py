"""A run's state: the user's objects, and Reprieve's own beside them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
import xxhash
from torch.nn.parallel import DistributedDataParallel

from reprieve.backend import ddp, objects, randomness, restoring
from reprieve.backend.codec import INTEGERS, Decoder, Encoder
from reprieve.checkpoints.subject import Snapshot
from reprieve.console import log
from reprieve.errors import ReprieveError, SettingError

_SMALL = 1 << 14


class TorchState:
    """Reprieve's own keys start with a dot. `own` holds objects with a `state_dict`."""

    def __init__(self, state: Mapping[str, object], own: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise SettingError(
                f"state is a {type(state).__name__}; give a dict, such as "
                "{'model': model, 'optimizer': optimizer}"
            )
        for key, value in state.items():
            if not isinstance(key, str) or not key or key.startswith("."):
                raise SettingError(f"state has the key {key!r}; use text that starts with no dot")
            if value is not None and not objects.is_restorable(value):
                raise SettingError(
                    f"state[{key!r}] is a {type(value).__name__}, which cannot be restored in "
                    f"place; put it in a dict, as {{'extra': {{{key!r}: ...}}}}, or give it "
                    "state_dict() and load_state_dict()"
                )
        # None stands for a part that this configuration lacks, such as a scheduler.
        self._state = {key: value for key, value in state.items() if value is not None}
        self._own = own
        self.wrappers: list[DistributedDataParallel] = []
        self.restored_random: Mapping[str, Any] | None = None
        self.entry_random: Mapping[str, Any] = {}  # when the first attempt entered the block
        self.trained: Callable[[], Iterable[object]] = tuple  # hidden inside a framework's state
        self._restored_syncs: list[bool] = []
        self._frozen: tuple[Snapshot, dict[str, torch.Tensor], str] | None = None
        self._places: set[str] | None = None

    def live_objects(self) -> list[object]:
        return [*objects.live_objects(self._state), *self.trained()]

    def capture(self) -> Snapshot:
        if self._frozen is not None:
            return self._frozen[0]
        encoder = Encoder()
        found: list[str] = []
        # First, and put back last: a state_dict() that draws must not make a save change the run.
        with randomness.kept() as random_state:
            values = {
                key: objects.capture(value, (key,), found) for key, value in self._state.items()
            }
            values |= {key: value.state_dict() for key, value in self._own.items()}
        self._check_places(found)
        values[".random"], values[".entry"] = random_state, self.entry_random
        # After a forward pass without gradients, DDP skips its next broadcast of the buffers.
        values[".ddp"] = [bool(wrapper.require_forward_param_sync) for wrapper in self.wrappers]
        trees = {key: encoder.encode(value, (key,)) for key, value in values.items()}

        same = ddp.replicated(self.wrappers, self.live_objects()) if self.wrappers else set()
        shared = {name: encoder.tensors[name] for key, name in encoder.names.items() if key in same}
        return Snapshot(
            trees=trees,
            tensors=encoder.tensors,
            replicated={name: t.numel() * t.element_size() for name, t in shared.items()},
            fingerprint=fingerprint(shared),
        )

    def _check_places(self, found: list[str]) -> None:
        new = [path for path in found if self._places is not None and path not in self._places]
        self._places = {*(self._places or ()), *found}
        if new:
            log.warning(
                "state %r is an object that was not there at start-up, so a resume will have "
                "nothing to restore it into; keep a copy of its state_dict() there instead",
                new[0],
            )

    def restore(self, trees: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
        for key in self._state:
            if key not in trees:
                raise ReprieveError(f"state has {key!r}, which is not in the checkpoint")
        for key in trees:
            if key not in self._state and not key.startswith("."):
                raise ReprieveError(f"the checkpoint has {key!r}, which is not in state")
        decoder = Decoder(tensors)
        saved = {key: decoder.decode(tree) for key, tree in trees.items()}
        restoring.restore(self._state, saved, decoder.origin)
        for key, value in self._own.items():
            value.load_state_dict(saved[key])
        self._restored_syncs = saved[".ddp"]
        self.restored_random, self.entry_random = saved[".random"], saved[".entry"]
        self.restore_volatile()

    def restore_volatile(self) -> None:
        """What set-up code can disturb between the load and the next step."""
        for wrapper, sync in zip(self.wrappers, self._restored_syncs, strict=False):
            wrapper.require_forward_param_sync = sync
        if self.restored_random is not None:
            randomness.restore(self.restored_random)

    def freeze(self) -> None:
        """Until `thaw`, a capture gives the state as it is now, without a copy of all of it.

        Small tensors are copied. Large ones are not expected to change, which is checked.
        """
        snapshot = self.capture()
        large = {name: t for name, t in snapshot.tensors.items() if t.numel() > _SMALL}
        tensors = {name: t if name in large else t.clone() for name, t in snapshot.tensors.items()}
        self._frozen = attrs.evolve(snapshot, tensors=tensors), large, fingerprint(large)

    def is_still_frozen(self) -> bool:
        """False if, say, averaged weights have been swapped in for an evaluation."""
        return self._frozen is not None and fingerprint(self._frozen[1]) == self._frozen[2]

    def thaw(self) -> None:
        self._frozen = None


def fingerprint(tensors: Mapping[str, torch.Tensor]) -> str:
    """Of names, shapes and each tensor's bits, summed where they lie. Hashing would be slower."""
    digest = xxhash.xxh3_64(repr([(name, tuple(t.shape)) for name, t in tensors.items()]).encode())
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors.values():
        bits = tensor.resolve_neg().view(INTEGERS[tensor.element_size()])
        # In their own width, where they wrap around. A wider sum would copy the tensor first.
        sums.setdefault(tensor.device, []).append(bits.sum(dtype=bits.dtype).long())
    for totals in sums.values():
        digest.update(repr(torch.stack(totals).tolist()).encode())
    return digest.hexdigest()
