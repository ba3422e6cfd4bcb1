"""The tensors that a writer may be handed, and how to tell that they came back the same."""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable, Mapping

import torch

from reprieve.pytorch.io.safetensors_header import DTYPES
from reprieve.pytorch.private_api import count_collectives as count_collectives
from reprieve.pytorch.state.encode import is_plain

Tensors = dict[str, torch.Tensor]


def _numbers(*shape: int, start: int = 1) -> torch.Tensor:
    return torch.arange(start, start + math.prod(shape), dtype=torch.float32).reshape(shape)


def plain(seed: int = 0) -> Tensors:
    shapes = {"model/weight": (3, 4), "model/bias": (4,), "optimizer/state/0/exp_avg": (2, 3, 2)}
    return {name: _numbers(*shape, start=100 * seed + len(name)) for name, shape in shapes.items()}


def _dtypes() -> Tensors:
    # Any bits at all, so that NaNs with payloads, and numbers too fine for a float, are among them.
    noise = random.Random(0).randbytes(1024) + bytes(7) + b"\x80" + b"\xff" * 8
    raw = torch.frombuffer(bytearray(noise), dtype=torch.uint8)
    found = {str(d): raw > 127 if d is torch.bool else raw.clone().view(d) for d in DTYPES}
    return {"odd": raw[:3].clone(), **found, "large": _numbers(300_001)}


def _layouts() -> Tensors:
    found = {
        "transposed": _numbers(3, 4).t(),
        "every other": _numbers(9)[::2],
        "column": _numbers(3, 4)[:, 1],
        "one of a column": _numbers(1, 4)[:, 1],
        "offset": _numbers(4, 3)[2:],
        "expanded": _numbers(3).expand(2, 3),
        "channels last": _numbers(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "negated": torch.complex(_numbers(3), _numbers(3)).conj().imag,
        "one negated": torch.complex(_numbers(1), _numbers(1)).conj().imag,
    }
    if torch.cuda.is_available():
        found |= {"on a GPU": _numbers(3, 4).cuda(), "strided on a GPU": _numbers(3, 4).cuda().t()}
    return found


def _shapes() -> Tensors:
    shapes = [(), (1,), (0,), (0, 3), (2, 0, 3), (1, 1, 1, 1, 1, 2)]
    return {f"shape {len(shape)} {math.prod(shape)}": _numbers(*shape) for shape in shapes} | {
        "count": torch.tensor(7),
        "flag": torch.tensor(True),
    }


def _views() -> Tensors:
    base = _numbers(4, 4)
    return {
        "whole": base,
        "again": base.detach(),
        "head": base[:3],
        "tail": base[1:],
        "flat": base.view(-1),
        "bits": base.view(torch.int32),
    }


def _names() -> Tensors:
    names = ["a", "A", "a/b", "a.b", "a_b", "a/b/", "a~", "a[0:2]", "a[2:4,0:1]", "../a", "/", "."]
    names += [" a ", 'a"b\\c', "a\nb", "größe/重み", "0", "metadata", "file", "long/" * 80]
    return {name: _numbers(2, start=index) for index, name in enumerate(names)}


# By the rule that each one tests. Each call makes the same values anew.
SAMPLES: dict[str, Callable[[], Tensors]] = {
    "round trip": plain,
    "dtypes": _dtypes,
    "layouts": _layouts,
    "shapes": _shapes,
    "views": _views,
    "names": _names,
}


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8)


def difference(found: object, expected: torch.Tensor) -> str | None:
    """How `found` falls short, if it does. Its strides are its own affair."""
    if not isinstance(found, torch.Tensor):
        return "not at all" if found is None else f"as a {type(found).__name__}"
    if not (is_plain(found) and found.is_cpu):
        return f"as a {found.layout} tensor on {found.device}"
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return (
            f"as {found.dtype} {list(found.shape)}, and it was written as "
            f"{expected.dtype} {list(expected.shape)}"
        )
    return None if torch.equal(_bytes(found), _bytes(expected)) else "with other bits"


def marks(tensors: Mapping[str, torch.Tensor]) -> dict[str, object]:
    """Differs after any change to the dict, or to a tensor in it."""

    def mark(t: torch.Tensor) -> object:
        form = t.data_ptr(), t.dtype, t.shape, t.stride(), t.requires_grad
        return id(t), form, bytes(_bytes(t).tolist())

    return {name: mark(t) if isinstance(t, torch.Tensor) else None for name, t in tensors.items()}


def overwrite(tensors: Mapping[str, torch.Tensor]) -> None:
    for tensor in tensors.values():
        tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).zero_()


def random_state() -> object:
    numpy = sys.modules.get("numpy.random")
    state = numpy.get_state() if numpy else ()
    return (
        random.getstate(),
        torch.get_rng_state().tolist(),
        state and (state[1].tolist(), state[2]),
    )
