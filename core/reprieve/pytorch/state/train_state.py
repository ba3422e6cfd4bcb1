"""A run's training state: the script's objects, and Reprieve's internal state beside them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch.nn.parallel import DistributedDataParallel

from reprieve.checkpoint.interfaces import Capture, Fetch, StateMetadata
from reprieve.checkpoint.manifest import FILE, Damaged
from reprieve.checkpoint.shards import RankView
from reprieve.errors import ReprieveError, describe
from reprieve.pytorch import ddp, inexact, rng
from reprieve.pytorch.attributes.tracker import attribute_path
from reprieve.pytorch.gpu import devices
from reprieve.pytorch.io.safetensors_reader import ReadItem
from reprieve.pytorch.state import objects, restoring, roles, unsaved
from reprieve.pytorch.state.decode import Decoder, PlaceholderDecoder
from reprieve.pytorch.state.deepspeed import engines
from reprieve.pytorch.state.deepspeed.tensors import EngineTensors
from reprieve.pytorch.state.encode import Encoder, dtype_of, storable
from reprieve.pytorch.state.fingerprint import fingerprint, hash_contents
from reprieve.pytorch.state.load_plan import LoadPlanner
from reprieve.pytorch.state.script_state import ScriptState
from reprieve.pytorch.state.staging import LiveCapture, Stager
from reprieve.pytorch.state.structure_record import StructureRecord
from reprieve.settings import Settings
from reprieve.util.garbage import gc_paused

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


@attrs.frozen(kw_only=True)
class _FrozenState:
    capture: LiveCapture
    uncopied: dict[str, torch.Tensor]  # The capture's large tensors, which are the live ones.
    fingerprint: str  # That of `uncopied`, when the state was frozen.


def _record_in(values: Mapping[str, Any]) -> StructureRecord | None:
    try:
        return StructureRecord.from_state(values[".structure"]) if ".structure" in values else None
    except _MALFORMED_STATE_ERRORS as error:
        raise Damaged(f"in {FILE}, '.structure' is malformed: {describe(error)}") from None


class TorchState:
    """The `StateProvider` for PyTorch.

    `internal` has Reprieve's objects with a `state_dict`, under keys that start with a dot.
    `per_rank` is added to the setting of that name. `before_read` may edit a checkpoint's trees.
    """

    def __init__(
        self,
        script: ScriptState,
        internal: Mapping[str, Any],
        settings: Settings,
        *,
        per_rank: Iterable[str],
        before_save: Callable[[], None],
        before_read: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        self.script = script
        self._internal = internal
        self._before_save, self._before_read = before_save, before_read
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

        self._gpu_at_entry = devices.current()
        self._main_gpu: int | None = None  # That for which a checkpoint has been read.
        self._gpu_shift = 0  # How far its index is from the saved one.
        self._frozen: _FrozenState | None = None
        self._source: tuple[RankView, Fetch] | None = None  # See `restore_again`.
        self._overwritten: set[str] = set()  # The names that a load has read into live tensors.

    def live_objects(self) -> list[object]:
        return [*self.script.parts().values(), *objects.tensors_in(self.script.entries).values()]

    def _possibly_on_gpu(self) -> dict[str, object]:
        tensors = objects.tensors_in(self.script.entries)
        return self.script.parts() | {objects.path_of(keys): each for keys, each in tensors.items()}

    def find_main_gpu(self) -> devices.MainGpu | None:
        if not torch.cuda.is_initialized():
            return None
        return devices.MainGpu.find(self._possibly_on_gpu(), self._gpu_at_entry)

    def _match_main_gpu(self, stored: Any) -> None:
        """Find this attempt's GPU for that in `stored`. Earlier releases do not name theirs."""
        if stored is None:
            live = self.find_main_gpu()
            self._main_gpu, self._gpu_shift = live.index if live else None, 0
            return
        try:
            saved = devices.MainGpu(**stored)
            self._main_gpu = saved.in_this_attempt(self._possibly_on_gpu(), self._gpu_at_entry)
            self._gpu_shift = self._main_gpu - saved.index
        except TypeError as error:
            raise Damaged(f"in {FILE}, '.gpu' is malformed: {describe(error)}") from None

    @gc_paused()
    def capture(self, *, background: bool = False) -> Capture:
        with inexact.saving():
            self._before_save()
            live = self.live()
        return self.stager.start(live) if background else live

    def warn_as_a_save_would(self) -> None:
        self._before_save()

    @gc_paused()
    def check_resumable(self) -> None:
        """Capture the state, and put it through the checks of a resume. No tensor is read."""
        trees = self.capture().metadata.trees
        decoder = PlaceholderDecoder()
        try:
            placeholders = decoder.decode_all(trees)
            with rng.kept():
                self.script.plan(placeholders, _record_in(placeholders), decoder.origin, {}, None)
        except ReprieveError as error:
            raise ReprieveError(f"the state could be saved but not resumed: {error}") from error

    def reached(self) -> set[int]:
        """Return the ids of the objects, containers and tensors that a resume restores in place."""
        saved = self.live_objects()
        reached = [*self.script.reached(), *engines.with_their_parts(saved)]
        return {*map(id, reached), *unsaved.held(saved)}

    def look(self) -> None:
        """Warn of what a resume could not rebuild, without reading any tensor's contents."""
        self.stager.wait()
        self.script.check()
        self.script.attributes.look()

    def live(self) -> LiveCapture:
        """Capture the state without copying any tensor."""
        # This asks each tensor for its address, which copy-on-write would take for a write.
        self.stager.wait()
        if self._frozen is not None:
            return self._frozen.capture
        # The random state is captured first and put back last. A `state_dict` may draw random
        # numbers, and a save must not change the run.
        with rng.kept() as random_state:
            self.script.check()
            values = self.script.collect()
            live_objects = self.live_objects()
            tensor_roles = roles.find(live_objects)
            main_gpu = self.find_main_gpu()
            encoder = Encoder(tensor_roles.buffers, main_gpu.index if main_gpu else None)
            trees = self.script.encode(values, encoder)
            internal = self.internal_values(random_state, main_gpu)
            internal |= self.script.internal_values(values, encoder.covered())
        trees |= {key: encoder.encode(value, (key,)) for key, value in internal.items()}

        tensors = encoder.tensors
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}

        def names_at(wanted: set[int]) -> set[str]:
            return {name for name, address in addresses.items() if address in wanted}

        replicated = ddp.replicated(self.wrappers, live_objects) if self.wrappers else set()
        for engine in engines.among(live_objects):
            replicated |= EngineTensors(engine).replicated()
        metadata = StateMetadata(
            trees=trees,
            sizes={name: tensor.nbytes for name, tensor in tensors.items()},
            replicated={
                name: tensors[name].shape[0] if tensors[name].ndim > 1 else 1
                for identity, name in encoder.names.items()
                if identity in replicated
            },
            idle=names_at(tensor_roles.idle),
            trainable=names_at(tensor_roles.trainable),
            boxes=encoder.boxes,
            meshes=encoder.describe_meshes(),
        )
        return LiveCapture(
            metadata=metadata,
            tensors=tensors,
            constant_between_steps=names_at(tensor_roles.constant_between_steps),
        )

    def internal_values(
        self, random_state: Mapping[str, Any], main_gpu: devices.MainGpu | None
    ) -> dict[str, Any]:
        values = {key: value.state_dict() for key, value in self._internal.items()} | {
            ".random": random_state,
            ".entry": self.entry_random,
            # After a forward pass without gradients, DDP skips its next broadcast of the buffers.
            ".ddp": [bool(wrapper.require_forward_param_sync) for wrapper in self.wrappers],
        }
        return values | ({".gpu": attrs.asdict(main_gpu)} if main_gpu else {})

    def waited(self) -> float:
        return self.stager.waited_s

    def may_differ(self, path: str) -> bool:
        path = attribute_path(path) or path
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

    def read(self, view: RankView, fetch: Fetch) -> Callable[[], None]:
        view = attrs.evolve(view, trees=self._before_read(view.trees))
        restore_script, saved = self._read(view, fetch)

        def restore() -> None:
            self.differing, self._source = view.differing, (view, fetch)
            try:
                self._restore_internal(saved)
            except _MALFORMED_STATE_ERRORS as error:
                raise ReprieveError(
                    f"its record of the loop or of the random state is malformed: {describe(error)}"
                ) from error
            with rng.kept():
                restore_script()

        return restore

    def restore_again(self, keys: Collection[str] | None = None) -> None:
        """Read entries of the checkpoint once more, since set-up code has changed them."""
        if self._source is not None:
            self._overwritten.clear()
            with rng.kept():
                self._read(*self._source, keys)[0]()

    def release_checkpoint(self) -> None:
        """Free the manifest. No set-up code is still to come."""
        self._source = None

    @gc_paused()
    def _read(
        self, view: RankView, fetch: Fetch, keys: Collection[str] | None = None
    ) -> tuple[Callable[[], None], dict[str, Any]]:
        script, trees = self.script, view.trees
        entries = script.entries
        if keys is not None:
            trees = {key: trees[key] for key in (*keys, ".structure") if key in trees}
            view = attrs.evolve(view, trees=trees)
        # Whether the checkpoint fits is checked on placeholders, before any live tensor changes.
        placeholder_decoder = PlaceholderDecoder()
        placeholders = placeholder_decoder.decode_all(trees)
        record = _record_in(placeholders)
        script.reshape(record, script.parts())
        reserved: restoring.Reservations = {}
        script.plan(placeholders, record, placeholder_decoder.origin, reserved, keys)

        if keys is None:
            self._match_main_gpu(placeholders.get(".gpu"))
        planner = LoadPlanner(placeholder_decoder.node_of)
        for name, node in placeholder_decoder.moved.items():
            planner.devices[name] = devices.device_of(node, self._main_gpu)
        for live, placeholder in script.attribute_counterparts(placeholders.get(".attributes", {})):
            planner.match_tensor(live, placeholder, in_place=False)
        planner.match(entries, placeholders, view, record.rebound if record else ())
        tensors, reads = planner.plan(view)
        if unrepaired := self._overwritten - tensors.keys():
            raise ReprieveError(
                f"it does not have {min(unrepaired)!r}, which a newer, damaged checkpoint was read "
                "into; move the damaged checkpoint away (`reprieve verify` names it)"
            )
        self._overwritten |= planner.filled_in_place
        with devices.filled_by_threads(tensors.values()):
            fetch(reads)
        decoder = Decoder(tensors, planner.skipped, main_gpu=self._main_gpu)
        saved = decoder.decode_all(trees)

        def restore() -> None:
            for name in sorted(decoder.classes.missing):
                inexact.warn_inexact(
                    "the checkpoint has values of the class %s, which the script has not defined "
                    "by now, so they come back as plain data; define it before the guard",
                    name,
                )
            plan = script.plan(saved, record, decoder.origin, reserved, keys)
            self.lost_on_load = plan.apply()
            if keys is None:
                is_own = view.differing is None
                script.after_restore(plan, record, saved.get(".attributes", {}), is_own=is_own)

        return restore, saved

    def _restore_internal(self, saved: Mapping[str, Any]) -> None:
        for key, value in self._internal.items():
            # The checkpoints of earlier releases have none of the others.
            if key in saved or key == ".progress":
                value.load_state_dict(saved[key])
        self._restored_ddp_syncs = saved[".ddp"]
        self.restored_random = rng.renumbered(saved[".random"], self._gpu_shift)
        self.entry_random = rng.renumbered(saved[".entry"], self._gpu_shift)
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
