"""A run's state: the user's objects, and Reprieve's own beside them."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
import xxhash
from torch.nn.parallel import DistributedDataParallel

from reprieve.checkpoint.checksums import checksum
from reprieve.checkpoint.interfaces import Capture, Fetch, StateMetadata
from reprieve.checkpoint.shards import RankView
from reprieve.errors import ReprieveError, SettingError, describe
from reprieve.pytorch import ddp, rng
from reprieve.pytorch.io import buffers
from reprieve.pytorch.io.safetensors_reader import Want
from reprieve.pytorch.state import objects, restoring, roles
from reprieve.pytorch.state.decode import Decoder, Rehearsal
from reprieve.pytorch.state.encode import Encoder, dtype_of, storable
from reprieve.pytorch.state.load_plan import Homes
from reprieve.pytorch.state.staging import LiveCapture, Stager, fingerprint
from reprieve.settings import Settings
from reprieve.util.log import log

_SMALL = 1 << 14


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """So many new objects would start a full collection, which can outlast the work itself."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def check_state(state: Mapping[str, object]) -> dict[str, object]:
    """Return the entries of a script's state, or raise if one cannot be restored in place."""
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
    return {key: value for key, value in state.items() if value is not None}


class TorchState:
    """Reprieve's own keys start with a dot. `own` holds objects with a `state_dict`."""

    def __init__(
        self,
        state: Mapping[str, object],
        own: Mapping[str, Any],
        settings: Settings,
        *,
        trained: Callable[[], Iterable[object]],
        per_rank: Iterable[str],
    ) -> None:
        self._state = state
        self._own = own
        self.per_rank = [*settings.per_rank, *per_rank]
        self.stage = Stager(overlaps=settings.overlap)
        self.differing: frozenset[str] | None = None  # as the restored `RankView` had it
        self.not_kept: list[str] = []  # restored, and not there afterwards
        self.wrappers: list[DistributedDataParallel] = []
        self.restored_random: Mapping[str, Any] | None = None
        self.entry_random: Mapping[str, Any] = {}  # when the first attempt entered the block
        self.trained = trained  # hidden inside a framework's state
        self._restored_syncs: list[bool] = []
        self._frozen: tuple[LiveCapture, dict[str, torch.Tensor], str] | None = None
        self._places: set[str] | None = None
        self._overwritten: set[str] = set()  # live tensors that a read has been let into

    def live_objects(self) -> list[object]:
        return [*objects.live_objects(self._state), *self.trained()]

    @_uncollected()
    def capture(self, *, background: bool = False) -> Capture:
        live = self.live()
        return self.stage.snapshot(live) if background else live

    def live(self) -> LiveCapture:
        self.stage.wait()  # merely asking for a tensor's address counts as a write
        if self._frozen is not None:
            return self._frozen[0]
        found: list[str] = []
        # First, and put back last: a state_dict() that draws must not make a save change the run.
        with rng.kept() as random_state:
            values = {
                key: objects.capture(value, (key,), found) for key, value in self._state.items()
            }
            values |= {key: value.state_dict() for key, value in self._own.items()}
        self._check_places(found)
        values[".random"], values[".entry"] = random_state, self.entry_random
        # After a forward pass without gradients, DDP skips its next broadcast of the buffers.
        values[".ddp"] = [bool(wrapper.require_forward_param_sync) for wrapper in self.wrappers]
        live = self.live_objects()
        role = roles.find(live)
        encoder = Encoder(role.buffers)
        trees = {key: encoder.encode(value, (key,)) for key, value in values.items()}

        tensors = encoder.tensors
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        same = ddp.replicated(self.wrappers, live) if self.wrappers else set()
        metadata = StateMetadata(
            trees=trees,
            sizes={name: tensor.nbytes for name, tensor in tensors.items()},
            replicated={
                name: tensors[name].shape[0] if tensors[name].ndim > 1 else 1
                for key, name in encoder.names.items()
                if key in same
            },
            idle={name for name, address in addresses.items() if address in role.idle},
            boxes={name: layout.box for name, layout in encoder.layouts.items()},
            meshes={
                mesh: (encoder.layouts[found[0][1]].mesh_size, _digest(found), found[0][0])
                for mesh, found in encoder.on_meshes.items()
            },
        )
        steady = {name for name, address in addresses.items() if address in role.steady}
        return LiveCapture(metadata=metadata, tensors=tensors, steady=steady)

    def _check_places(self, found: list[str]) -> None:
        new = [path for path in found if self._places is not None and path not in self._places]
        self._places = {*(self._places or ()), *found}
        if new:
            log.warning(
                "state %r is an object that was not there at start-up, so a resume will have "
                "nothing to restore it into; keep a copy of its state_dict() there instead",
                new[0],
            )

    def waited(self) -> float:
        return self.stage.waited

    def may_differ(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{prefix}/") for prefix in self.per_rank)

    def digests(self, nodes: list[Any], rank: int, fetch: Fetch) -> dict[str, str]:
        found: dict[str, str] = {}

        def note(name: str, tensor: torch.Tensor) -> None:
            found[name] = checksum(buffers.Bounce().out_of(tensor))

        wants = {}
        for node in nodes:
            form = storable(torch.empty(node["shape"], dtype=dtype_of(node), device="meta"))
            take = functools.partial(note, node["name"])
            wants[node["name"]] = Want(shape=tuple(form.shape), dtype=form.dtype, take=take)
        fetch({rank: wants} if wants else {})
        return found

    @_uncollected()
    def read(self, view: RankView, fetch: Fetch) -> Callable[[], None]:
        trees = view.trees
        for key in self._state:
            if key not in trees:
                raise ReprieveError(f"state has {key!r}, which is not in the checkpoint")
        for key in trees:
            if key not in self._state and not key.startswith("."):
                raise ReprieveError(f"the checkpoint has {key!r}, which is not in state")
        rehearsal = Rehearsal()
        stand_ins = rehearsal.decode_all(trees)
        owners = restoring.check(self._state, stand_ins, rehearsal.origin)
        homes = Homes(rehearsal.node_of)
        homes.find(self._state, stand_ins, view)
        tensors, wanted = homes.prepare(view)
        if left := self._overwritten - tensors.keys():
            raise ReprieveError(
                f"it does not have {min(left)!r}, which a newer, damaged checkpoint was read "
                "into; move that one away (`reprieve verify` names it)"
            )
        self._overwritten |= homes.filled
        # The threads that read know nothing of what is still being initialised on a GPU.
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        fetch(wanted)
        decoder = Decoder(tensors, homes.unwanted)
        saved = decoder.decode_all(trees)

        def restore() -> None:
            self.not_kept = restoring.restore(self._state, saved, decoder.origin, owners)
            self.differing = view.differing
            try:
                self._restore_own(saved)
            except (
                LookupError,
                TypeError,
                ValueError,
                AttributeError,
                OverflowError,
                RuntimeError,
            ) as error:
                raise ReprieveError(
                    f"its record of the loop or of the random state is malformed: {describe(error)}"
                ) from error

        return restore

    def _restore_own(self, saved: Mapping[str, Any]) -> None:
        for key, value in self._own.items():
            value.load_state_dict(saved[key])
        self._restored_syncs = saved[".ddp"]
        self.restored_random, self.entry_random = saved[".random"], saved[".entry"]
        rng.restore(self.entry_random)  # it is needed later, and must fail now
        self.restore_volatile()

    def restore_volatile(self) -> None:
        """What set-up code can disturb between the load and the next step."""
        for wrapper, sync in zip(self.wrappers, self._restored_syncs, strict=False):
            wrapper.require_forward_param_sync = sync
        if self.restored_random is not None:
            rng.restore(self.restored_random)

    def freeze(self) -> None:
        """Until `thaw`, a capture gives the state as it is now, without a copy of all of it.

        Small tensors are copied. Large ones are not expected to change, which is checked.
        """
        snapshot = self.live()
        large = {name: t for name, t in snapshot.tensors.items() if t.numel() > _SMALL}
        tensors = {name: t if name in large else t.clone() for name, t in snapshot.tensors.items()}
        self._frozen = attrs.evolve(snapshot, tensors=tensors), large, fingerprint(large)

    def is_still_frozen(self) -> bool:
        """False if, say, averaged weights have been swapped in for an evaluation."""
        return self._frozen is not None and fingerprint(self._frozen[1]) == self._frozen[2]

    def thaw(self) -> None:
        self._frozen = None


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
