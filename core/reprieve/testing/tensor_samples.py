"""The kinds of tensor that a writer may be given, and ways to tell that they are unchanged."""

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


def ordinary(seed: int = 0) -> Tensors:
    """Return dense float32 tensors, whose values differ for each seed."""
    shapes = {"model/weight": (3, 4), "model/bias": (4,), "optimizer/state/0/exp_avg": (2, 3, 2)}
    return {name: _numbers(*shape, start=100 * seed + len(name)) for name, shape in shapes.items()}


def _dtypes() -> Tensors:
    # Random bits include NaNs with payloads, and numbers that a float32 cannot hold. A negative
    # zero and a value with all bits set are added to them.
    noise = random.Random(0).randbytes(1024) + bytes(7) + b"\x80" + b"\xff" * 8
    raw = torch.frombuffer(bytearray(noise), dtype=torch.uint8)
    # The first tensor has an odd size, so that those after it are misaligned if they are packed.
    tensors = {"odd": raw[:3].clone()}
    for dtype in DTYPES:
        tensors[str(dtype)] = raw > 127 if dtype is torch.bool else raw.clone().view(dtype)
    tensors["large"] = _numbers(300_001)
    return tensors


def _layouts() -> Tensors:
    tensors = {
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
        tensors["on a GPU"] = _numbers(3, 4).cuda()
        tensors["strided on a GPU"] = _numbers(3, 4).cuda().t()
    return tensors


def _shapes() -> Tensors:
    shapes = [(), (1,), (0,), (0, 3), (2, 0, 3), (1, 1, 1, 1, 1, 2)]
    tensors = {f"shape {len(shape)} {math.prod(shape)}": _numbers(*shape) for shape in shapes}
    return tensors | {"count": torch.tensor(7), "flag": torch.tensor(True)}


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


# For each rule, a function that makes the tensors to test it with. Every call of such a function
# returns new tensors with the same values.
BY_RULE: dict[str, Callable[[], Tensors]] = {
    "round trip": ordinary,
    "dtypes": _dtypes,
    "layouts": _layouts,
    "shapes": _shapes,
    "views": _views,
    "names": _names,
}


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8)


def difference(actual: object, expected: torch.Tensor) -> str | None:
    """Describe how `actual` differs from `expected`, or return None. The strides may differ."""
    if not isinstance(actual, torch.Tensor):
        return "not at all" if actual is None else f"as a {type(actual).__name__}"
    if not (is_plain(actual) and actual.is_cpu):
        return f"as a {actual.layout} tensor on {actual.device}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return (
            f"as {actual.dtype} {list(actual.shape)}, and it was written as "
            f"{expected.dtype} {list(expected.shape)}"
        )
    return None if torch.equal(_bytes(actual), _bytes(expected)) else "with different bits"


def signatures(tensors: Mapping[str, object]) -> dict[str, object]:
    """Return a value for each name that changes if its tensor is changed or replaced."""
    return {name: _signature(tensor) for name, tensor in tensors.items()}


def _signature(tensor: object) -> object:
    if not isinstance(tensor, torch.Tensor):
        return None
    layout = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad
    return id(tensor), layout, bytes(_bytes(tensor).tolist())


def overwrite(tensors: Mapping[str, torch.Tensor]) -> None:
    """Zero the whole storage of each tensor, which also works for an expanded view."""
    for tensor in tensors.values():
        tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).zero_()


def random_state() -> object:
    """Return the state of the global generators, in a form that can be compared with `==`."""
    states: list[object] = [random.getstate(), torch.get_rng_state().tolist()]
    if numpy_random := sys.modules.get("numpy.random"):
        _, keys, position, *_ = numpy_random.get_state()
        states.append((keys.tolist(), position))
    return states
