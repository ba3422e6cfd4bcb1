"""The keys that a checkpoint offers, each with the trees that belong to it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from reprieve.checkpoint import manifest, tree
from reprieve.checkpoint.folder import Checkpoint
from reprieve.checkpoint.manifest import FILE, Damaged
from reprieve.errors import ReprieveError
from reprieve.pytorch.state import wrappers
from reprieve.pytorch.state.encode import ENGINE
from reprieve.settings import suggest

# The Lightning adapter saves its module's attributes under this path.
LIGHTNING_MODULE = "trainer/module"
_MODULE_KEYS = ("state", "eval", "frozen", "parallel", "peft")


@attrs.frozen
class Entry:
    tree: Any
    path: str  # Where its attributes and its structure are recorded.
    ranks: tuple[int, ...] = ()  # If it is joined from pipeline stages, the ranks that had those.
    engine: Any = None  # The tree of the DeepSpeed engine, if `tree` is that of its module.

    @property
    def is_module(self) -> bool:
        return tree.is_kind(self.tree, "object") and self.tree["kind"] == "module"

    @property
    def weights(self) -> dict[Any, Any]:
        """The nodes of a module's `state_dict`."""
        return items_of(self.tree["state"]["state"])

    def with_weights(self, weights: Mapping[str, Any]) -> Entry:
        node = {"$": "OrderedDict", "items": [list(item) for item in weights.items()]}
        return attrs.evolve(self, tree=object_node("module", self.tree["state"] | {"state": node}))

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.path}/")


def object_node(kind: str, state: Any) -> dict[str, Any]:
    return {"$": "object", "kind": kind, "state": state}


def _entry(node: Any, path: str) -> Entry:
    """To anything but another engine, a DeepSpeed engine is its module with the master weights."""
    if not (tree.is_kind(node, "object") and node["kind"] == ENGINE):
        return Entry(node, path)
    module = {key: item for key, item in node["state"].items() if key in _MODULE_KEYS}
    return Entry(object_node("module", module), path, engine=node)


def items_of(node: Any) -> dict[Any, Any]:
    """Return the nodes in a mapping that have text for keys. Any other node has none."""
    if not isinstance(node, dict):
        return {}
    if "$" not in node:
        return node
    if node["$"] == tree.COLUMNS:
        codec, (keys, numbers) = tree.Codec(), node["items"]
        if not isinstance(keys, list):
            return {}
        encoded = (codec.encode(each, ()) for each in codec.decode(numbers))
        node = {"$": "dict", "items": zip(keys, encoded, strict=True)}
    pairs = node["items"] if node["$"] in ("dict", "OrderedDict") else ()
    return {key: item for key, item in pairs if isinstance(key, str)}


class Entries:
    """What `rank` saved. With `completed`, it has what only other ranks saved, too."""

    def __init__(self, checkpoint: Checkpoint, rank: int, *, completed: bool = True) -> None:
        self._checkpoint, self.rank, self._completed = checkpoint, rank, completed
        self._trees: dict[str, Any] = {}
        self.rank_overrides: dict[str, int] = {}  # As in `RankView`.

    def of_rank(self, rank: int) -> Entries:
        return Entries(self._checkpoint, rank, completed=False)

    def tree(self, key: str) -> Any:
        """Return the tree of a stored key, or None. Only what is asked for is checked."""
        if key not in self._trees:
            self._trees[key] = self._checked_tree(key)
        return self._trees[key]

    def _checked_tree(self, key: str) -> Any:
        contents = self._checkpoint.manifest
        variants = contents.state.get(key, [])
        own = [variant for variant in variants if self.rank in variant["ranks"]]
        if not (own or (variants and self._completed)):
            return None
        chosen = (own or variants)[0]
        checked = variants if self._completed else own
        manifest.check_trees(attrs.evolve(contents, state={key: checked}))
        if not own:
            self._locate(chosen["tree"], chosen)
        if self._completed and len(variants) > 1:
            self._gather_scattered(chosen, variants)
        return chosen["tree"]

    def _locate(self, node: Any, variant: Mapping[str, Any]) -> None:
        for tensor in tree.tensor_nodes(node):
            self.rank_overrides[tensor["name"]] = variant["ranks"][0]

    def _gather_scattered(self, chosen: Any, variants: list[Any]) -> None:
        """Each rank saved some entries of a scattered dict, as under ZeRO. Add the others'."""
        merged = dict(_scattered_dicts(chosen["tree"]))
        for variant in variants if merged else ():
            for path, part in _scattered_dicts(variant["tree"]):
                if variant is not chosen and path in merged:
                    merged[path]["items"] += part["items"]
                    self._locate(part, variant)
        for whole in merged.values():
            whole["items"].sort(key=lambda item: item[0])

    @functools.cached_property
    def lightning(self) -> Any:
        """The tree of what the Lightning adapter has saved, or None for any other run."""
        try:
            saved = self.tree("trainer")["state"]["own"]["state"]
            return saved if "pytorch-lightning_version" in saved["checkpoint"] else None
        except (KeyError, TypeError):
            return None

    @functools.cached_property
    def _from_lightning(self) -> dict[str, Entry]:
        """Lightning's objects, under the keys that the other adapters give theirs."""
        if self.lightning is None:
            return {}
        saved = self.lightning["checkpoint"]
        module = {"state": saved["state_dict"], **self.lightning["switches"]}
        key = LIGHTNING_MODULE if "model" in self._stored_keys else "model"
        found = {key: Entry(object_node("module", module), LIGHTNING_MODULE)}
        descriptions = self.lightning.get("optimizers", [])
        for index, state in enumerate(saved["optimizer_states"]):
            description = descriptions[index] if index < len(descriptions) else {}
            found |= self._numbered("optimizer", index, "optimizer", description | {"state": state})
        if _entry(self.tree("model"), "model").engine:
            found = {}  # Under DeepSpeed, that entry has the module and the optimizer.
        for index, state in enumerate(saved["lr_schedulers"]):
            found |= self._numbered("scheduler", index, "object", state)
        return found

    def _numbered(self, role: str, index: int, kind: str, state: Any) -> dict[str, Entry]:
        key = f"{role} {index + 1}" if index else role
        path = f"trainer/{key}"
        return {path if key in self._stored_keys else key: Entry(object_node(kind, state), path)}

    @property
    def _stored_keys(self) -> list[str]:
        return [key for key in self._checkpoint.manifest.state if not key.startswith(".")]

    def listed(self) -> list[str]:
        """Return the keys. Lightning's "trainer" is left out, as its parts have keys."""
        hidden = "trainer" if self.lightning else None
        return [*self._from_lightning, *(key for key in self._stored_keys if key != hidden)]

    def find(self, key: str) -> Entry | None:
        """`key` may go on with the path of a submodule, as in `model/encoder`."""
        if key in self._stored_keys:
            node = self.tree(key)
            return None if node is None else _entry(node, key)
        if key in self._from_lightning:
            return self._from_lightning[key]
        owner, _, submodule = key.rpartition("/")
        entry = self.find(owner) if owner else None
        return entry and _submodule(entry, submodule.strip("."))

    def checked(self, key: object) -> Entry | None:
        """Do what `find` does, and raise `Damaged` for a malformed tree."""
        try:
            return self.find(key) if isinstance(key, str) else None
        except (KeyError, TypeError, AttributeError):
            raise Damaged(f"in {FILE}, {key!r} is malformed") from None

    def get(self, key: object) -> Entry:
        if (entry := self.checked(key)) is not None:
            return entry
        owner, _, submodule = str(key).rpartition("/")
        if owner:
            names = _state_dict_of(self.get(owner))
            children = dict.fromkeys(name.partition(".")[0] for name in names if "." in name)
            remedy = suggest(submodule, children) if children else "leave the part after the / out"
            raise ReprieveError(f"there is no submodule {submodule!r} in {owner!r}; {remedy}")
        keys = self.listed()
        remedy = suggest(str(key), keys) if keys else "its state is empty"
        if remedy.endswith("?"):
            remedy += f" It has {', '.join(keys)}"
        raise ReprieveError(f"{self._checkpoint} has no key {key!r}; {remedy}")

    def attributes(self, entry: Entry) -> dict[str, dict[str, Any]]:
        """Return the "attributes", "contents" and "digests" that were saved inside an entry."""
        found: dict[str, dict[str, Any]] = {"attributes": {}, "contents": {}, "digests": {}}
        for record in items_of(self.tree(".attributes")).values():
            for part, by_path in found.items():
                saved = items_of(items_of(record).get(part))
                by_path |= {path: node for path, node in saved.items() if entry.holds(path)}
        for rank in (each for each in entry.ranks if each != self.rank):
            for part, theirs in (
                self.of_rank(rank).attributes(Entry(entry.tree, entry.path)).items()
            ):
                for path in theirs.keys() - found[part].keys():
                    found[part][path] = theirs[path]
                    self._locate(theirs[path], {"ranks": [rank]})
        # Earlier releases saved the attributes of Lightning's module in a place of their own.
        is_lightnings = entry.path == LIGHTNING_MODULE and self.lightning
        if is_lightnings and (earlier := self.tree("trainer")["state"].get("attributes")):
            found["attributes"][entry.path] = earlier
        return found


def _scattered_dicts(root: Any) -> Iterator[tuple[str, Any]]:
    return ((path, leaf) for path, leaf in tree.leaves(root, "") if tree.is_kind(leaf, "scattered"))


def _state_dict_of(entry: Entry) -> dict[str, Any]:
    """An entry may be a module, or hold a `state_dict` in another way."""
    if entry.is_module:
        return entry.weights
    return items_of(entry.tree["state"] if tree.is_kind(entry.tree, "object") else entry.tree)


def _submodule(entry: Entry, name: str) -> Entry | None:
    """Return a part of an entry as if it were a module that was saved alone and unwrapped."""
    state = entry.tree["state"] if entry.is_module else {}
    parallel = state.get("parallel", ())
    prefix = wrappers.bare_name(name, parallel) + "."

    def inside(items: Mapping[str, Any]) -> dict[str, Any]:
        bare = ((wrappers.bare_name(key, parallel) + ".", item) for key, item in items.items())
        return {key[len(prefix) : -1]: item for key, item in bare if key.startswith(prefix)}

    weights = inside(_state_dict_of(entry))
    if not weights.keys() - {""}:
        return None
    node: dict[str, Any] = {"$": "OrderedDict", "items": [list(item) for item in weights.items()]}
    if "metadata" in state.get("state", ()):
        node["metadata"] = inside(items_of(state["state"]["metadata"]))
    module: dict[str, Any] = {"state": node, "peft": inside(state.get("peft", {}))}
    if "frozen" in state:
        module["frozen"] = list(inside(dict.fromkeys(state["frozen"])))
    return Entry(object_node("module", module), f"{entry.path}/{prefix[:-1].replace('.', '/')}")
