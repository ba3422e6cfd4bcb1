"""A run's training state: the script's objects, and Reprieve's internal state beside them."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.nn.parallel import DistributedDataParallel

from reprieve.checkpoint.interfaces import Capture, Fetch, StateMetadata
from reprieve.checkpoint.shards import RankView
from reprieve.errors import ReprieveError, SettingError, describe
from reprieve.pytorch import ddp, inexact, rng
from reprieve.pytorch.io.safetensors_reader import ReadItem
from reprieve.pytorch.state import objects, restoring, roles, unsaved
from reprieve.pytorch.state.decode import Decoder, PlaceholderDecoder
from reprieve.pytorch.state.encode import Encoder, dtype_of, storable
from reprieve.pytorch.state.fingerprint import fingerprint, hash_contents
from reprieve.pytorch.state.load_plan import LoadPlanner
from reprieve.pytorch.state.staging import LiveCapture, Stager
from reprieve.settings import Settings
from reprieve.util.log import log

# `freeze` copies the tensors that have at most this many elements.
_FREEZE_COPY_ELEMENTS = 1 << 14

# What restoring Reprieve's internal state raises if a manifest has the wrong values for it.
_MALFORMED_STATE_ERRORS = (
    AttributeError,
    LookupError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Turn the garbage collector off for the length of the block.

    Encoding or decoding the state makes so many objects that it would start a full collection,
    which can take longer than the work itself.
    """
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
            raise SettingError(
                f"state has the key {key!r}; use a string that does not start with a dot"
            )
        if value is not None and not objects.is_restorable(value):
            raise SettingError(
                f"state[{key!r}] is a {type(value).__name__}, which cannot be restored in "
                f"place; put it in a dict, as {{'extra': {{{key!r}: ...}}}}, or give it "
                "state_dict() and load_state_dict()"
            )
    # None stands for a part that this configuration lacks, such as a scheduler.
    return {key: value for key, value in state.items() if value is not None}


@attrs.frozen(kw_only=True)
class _FrozenState:
    capture: LiveCapture
    uncopied: dict[str, torch.Tensor]  # The capture's large tensors, which are the live ones.
    fingerprint: str  # That of `uncopied`, when the state was frozen.


class TorchState:
    """The `StateProvider` for PyTorch.

    `state` is the script's. `internal` has Reprieve's objects with a `state_dict`, under keys that
    start with a dot. `trained` returns the modules and optimizers that are hidden inside a
    framework's state. `per_rank` is added to the setting of that name.
    """

    def __init__(
        self,
        state: Mapping[str, object],
        internal: Mapping[str, Any],
        settings: Settings,
        *,
        trained: Callable[[], Iterable[object]],
        per_rank: Iterable[str],
        before_save: Callable[[], None],
    ) -> None:
        self._state = state
        self._internal = internal
        self._trained = trained
        self._before_save = before_save
        self._per_rank = [*settings.per_rank, *per_rank]
        self.stager = Stager(overlaps=settings.overlap)
        # The session sets this once the model has been wrapped, which may be after the load.
        self.wrappers: list[DistributedDataParallel] = []
        # The random state with which the run's first attempt entered the guarded block.
        self.entry_random: Mapping[str, Any] = {}

        # A restore sets the next four.
        self.differing: frozenset[str] | None = None  # As in `RankView`.
        self.lost_on_load: list[str] = []  # The paths of values that an object was given, and lost.
        self.restored_random: Mapping[str, Any] | None = None
        self._restored_ddp_syncs: list[bool] = []

        self._frozen: _FrozenState | None = None
        self._object_paths: set[str] | None = None  # Where earlier captures found live objects.
        self._overwritten: set[str] = set()  # The names that a load has read into live tensors.

    def live_objects(self) -> list[object]:
        return [*objects.live_objects(self._state), *self._trained()]

    @_gc_paused()
    def capture(self, *, background: bool = False) -> Capture:
        with inexact.saving():
            self._before_save()
            live = self.live()
        return self.stager.start(live) if background else live

    def reached(self) -> set[int]:
        """Return the ids of the objects, containers and tensors that a resume restores in place."""
        return set(unsaved.held([self._state, *self.live_objects()]))

    def live(self) -> LiveCapture:
        """Capture the state without copying any tensor."""
        # This asks each tensor for its address, which copy-on-write would take for a write.
        self.stager.wait()
        if self._frozen is not None:
            return self._frozen.capture
        values = self._collect_values()
        live_objects = self.live_objects()
        tensor_roles = roles.find(live_objects)
        encoder = Encoder(tensor_roles.buffers)
        trees = {key: encoder.encode(value, (key,)) for key, value in values.items()}

        tensors = encoder.tensors
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}

        def names_at(wanted: set[int]) -> set[str]:
            return {name for name, address in addresses.items() if address in wanted}

        replicated = ddp.replicated(self.wrappers, live_objects) if self.wrappers else set()
        metadata = StateMetadata(
            trees=trees,
            sizes={name: tensor.nbytes for name, tensor in tensors.items()},
            replicated={
                name: tensors[name].shape[0] if tensors[name].ndim > 1 else 1
                for identity, name in encoder.names.items()
                if identity in replicated
            },
            idle=names_at(tensor_roles.idle),
            boxes={name: layout.box for name, layout in encoder.layouts.items()},
            meshes=encoder.describe_meshes(),
        )
        return LiveCapture(
            metadata=metadata,
            tensors=tensors,
            constant_between_steps=names_at(tensor_roles.constant_between_steps),
        )

    def _collect_values(self) -> dict[str, Any]:
        """Return the value to be encoded for each key of a checkpoint."""
        object_paths: list[str] = []
        # The random state is captured first and put back last. A `state_dict` may draw random
        # numbers, and a save must not change the run.
        with rng.kept() as random_state:
            values = {
                key: objects.capture(value, (key,), object_paths)
                for key, value in self._state.items()
            }
            values |= {key: value.state_dict() for key, value in self._internal.items()}
        self._warn_of_new_objects(object_paths)
        values[".random"] = random_state
        values[".entry"] = self.entry_random
        # After a forward pass without gradients, DDP skips its next broadcast of the buffers.
        values[".ddp"] = [bool(wrapper.require_forward_param_sync) for wrapper in self.wrappers]
        return values

    def _warn_of_new_objects(self, paths: list[str]) -> None:
        if self._object_paths is None:
            self._object_paths = set(paths)
        elif new_paths := [path for path in paths if path not in self._object_paths]:
            self._object_paths.update(new_paths)
            log.warning(
                "state %r is an object that was not there at start-up, so a resume will have "
                "nothing to restore it into; keep a copy of its state_dict() there instead",
                new_paths[0],
            )

    def waited(self) -> float:
        return self.stager.waited_s

    def may_differ(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{prefix}/") for prefix in self._per_rank)

    def digests(self, nodes: list[Any], rank: int, fetch: Fetch) -> dict[str, str]:
        digests: dict[str, str] = {}

        def add_digest(name: str, tensor: torch.Tensor) -> None:
            digests[name] = hash_contents(tensor).hex()

        items = {}
        for node in nodes:
            stored = storable(torch.empty(node["shape"], dtype=dtype_of(node), device="meta"))
            items[node["name"]] = ReadItem(
                shape=tuple(stored.shape),
                dtype=stored.dtype,
                receive=functools.partial(add_digest, node["name"]),
            )
        fetch({rank: items} if items else {})
        return digests

    @_gc_paused()
    def read(self, view: RankView, fetch: Fetch) -> Callable[[], None]:
        self._check_keys(view.trees)
        # Whether the checkpoint fits is checked on placeholders, before any live tensor changes.
        placeholder_decoder = PlaceholderDecoder()
        placeholders = placeholder_decoder.decode_all(view.trees)
        reserved = restoring.check(self._state, placeholders, placeholder_decoder.origin)

        planner = LoadPlanner(placeholder_decoder.node_of)
        planner.match(self._state, placeholders, view)
        tensors, reads = planner.plan(view)
        if unrepaired := self._overwritten - tensors.keys():
            raise ReprieveError(
                f"it does not have {min(unrepaired)!r}, which a newer, damaged checkpoint was read "
                "into; move the damaged checkpoint away (`reprieve verify` names it)"
            )
        self._overwritten |= planner.filled_in_place
        # The threads that read do not wait for kernels that are still initialising these tensors.
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        fetch(reads)
        decoder = Decoder(tensors, planner.skipped)
        saved = decoder.decode_all(view.trees)

        def restore() -> None:
            self.lost_on_load = restoring.restore(self._state, saved, decoder.origin, reserved)
            self.differing = view.differing
            try:
                self._restore_internal(saved)
            except _MALFORMED_STATE_ERRORS as error:
                raise ReprieveError(
                    f"its record of the loop or of the random state is malformed: {describe(error)}"
                ) from error

        return restore

    def _check_keys(self, trees: Mapping[str, Any]) -> None:
        for key in self._state:
            if key not in trees:
                raise ReprieveError(f"state has {key!r}, which is not in the checkpoint")
        for key in trees:
            if key not in self._state and not key.startswith("."):
                raise ReprieveError(f"the checkpoint has {key!r}, which is not in state")

    def _restore_internal(self, saved: Mapping[str, Any]) -> None:
        for key, value in self._internal.items():
            value.load_state_dict(saved[key])
        self._restored_ddp_syncs = saved[".ddp"]
        self.restored_random = saved[".random"]
        self.entry_random = saved[".entry"]
        # This state is needed only later. It is tried out here, so that a malformed one fails now.
        rng.restore(self.entry_random)
        self.restore_volatile()

    def restore_volatile(self) -> None:
        """Restore again what set-up code may have changed between the load and the next step."""
        for wrapper, sync in zip(self.wrappers, self._restored_ddp_syncs, strict=False):
            wrapper.require_forward_param_sync = sync
        if self.restored_random is not None:
            rng.restore(self.restored_random)

    def freeze(self) -> None:
        """Make every capture until `thaw` give the state as it is at this moment.

        Only small tensors are copied. Large ones are not expected to change meanwhile, and
        `is_still_frozen` checks that they have not.
        """
        live = self.live()
        large = {
            name: tensor
            for name, tensor in live.tensors.items()
            if tensor.numel() > _FREEZE_COPY_ELEMENTS
        }
        tensors = {
            name: tensor if name in large else tensor.clone()
            for name, tensor in live.tensors.items()
        }
        self._frozen = _FrozenState(
            capture=attrs.evolve(live, tensors=tensors),
            uncopied=large,
            fingerprint=fingerprint(large),
        )

    def is_still_frozen(self) -> bool:
        """Whether the frozen state is intact. An evaluation may swap in averaged weights, say."""
        frozen = self._frozen
        return frozen is not None and fingerprint(frozen.uncopied) == frozen.fingerprint

    def thaw(self) -> None:
        self._frozen = None
