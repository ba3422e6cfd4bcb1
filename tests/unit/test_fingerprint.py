"""Fingerprints and row checksums notice every change of a tensor, including a mere reordering."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from reprieve.pytorch import private_api
from reprieve.pytorch.io.safetensors_header import DTYPES
from reprieve.pytorch.state import fingerprint as fingerprints
from reprieve.pytorch.state.fingerprint import fingerprint, hash_contents, row_checksums

each_width = pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str
)


@pytest.fixture(params=["hashed", "as on a device"])
def either_method(request, monkeypatch):
    if request.param == "as on a device":
        monkeypatch.setattr(fingerprints, "_can_hash_directly", lambda tensor: False)


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small tensors take the paths of large ones."""
    fingerprints._weights(torch.device("cpu"))  # The cache must keep the weights of a full block.
    monkeypatch.setattr(fingerprints, "_BLOCK_BYTES", 32)
    monkeypatch.setattr(fingerprints, "_CPU_BATCH_BYTES", 64)
    monkeypatch.setattr(fingerprints, "_DEVICE_BATCH_BYTES", 128)
    monkeypatch.setattr(fingerprints, "_BATCH_ROWS", 2)


def count_distinct(tensors):
    return len({fingerprint({"weight": tensor}) for tensor in tensors})


def swapped(tensor, first, second):
    flat = tensor.flatten().clone()
    flat[[first, second]] = flat[[second, first]]
    return flat.view(tensor.shape)


@each_width
@pytest.mark.parametrize("shape", [(6,), (2, 3), (3, 2), (6, 1)], ids=str)
def test_every_permutation_has_its_own_fingerprint(either_method, dtype, shape):
    orders = itertools.permutations(range(6))
    assert count_distinct(torch.tensor(order).to(dtype).view(shape) for order in orders) == 720


@each_width
@pytest.mark.parametrize("shape", [(45,), (5, 9), (1, 5, 9)], ids=str)
def test_any_swap_shows_across_blocks_and_batches(either_method, small_blocks, dtype, shape):
    tensor = torch.arange(45).to(dtype).view(shape)
    swaps = [swapped(tensor, *pair) for pair in itertools.combinations(range(45), 2)]
    assert count_distinct([tensor, *swaps]) == len(swaps) + 1


def test_large_tensors_with_moved_rows_columns_or_blocks_differ(either_method):
    matrix = torch.randn(1536, 1536)
    moved = [matrix.flip(0), matrix.flip(1), matrix.T.contiguous(), matrix.roll(1, 0)]
    assert count_distinct([matrix, matrix.clone(), *moved]) == 5
    blocks = matrix.view(9, -1)
    assert count_distinct([blocks.flatten(), blocks.roll(1, 0).flatten()]) == 2


def test_swaps_that_keep_the_sum_of_every_row_and_column_show(either_method):
    assert count_distinct([torch.eye(2), 1 - torch.eye(2)]) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_every_choice_of_signs_has_its_own_fingerprint(either_method, dtype):
    signs = itertools.product([1.0, -1.0], repeat=8)
    assert count_distinct(torch.tensor(each, dtype=dtype) for each in signs) == 256


def test_contents_are_tied_to_their_names_shapes_and_dtypes(either_method):
    first, second = torch.randn(2, 4, 6)
    variants = [
        {"a": first, "b": second},
        {"a": second, "b": first},
        {"b": first, "a": second},
        {"a": first.view(6, 4), "b": second},
        {"a": first.view(torch.int32), "b": second},
    ]
    assert len(set(map(fingerprint, variants))) == len(variants)


def test_a_transposed_view_differs_from_the_tensor_whose_memory_it_shares(either_method):
    matrix = torch.randn(4, 4)
    assert count_distinct([matrix, matrix.T, matrix.T.clone()]) == 2


def test_the_number_of_threads_makes_no_difference(monkeypatch):
    tensors = {"large": torch.randn(7 << 20), "scalar": torch.ones(()), "empty": torch.ones(0, 3)}
    expected = fingerprint(tensors)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert fingerprint(tensors) == expected


def views_of(dtype):
    base = torch.randint(2 if dtype is torch.bool else 256, (6, 5, 64), dtype=torch.uint8)
    base = base.view(dtype)
    flat = base.flatten()
    return [
        *(base, base.mT, base[1:, ::2], base[:, 0, :3], base[:, 0, :1], base[:1], base[:0]),
        *(base[:, :0], base[0, 0, 0], base[0, 0].expand(7, -1)),
        *(flat[1:], flat[1:9], flat[::3], flat[::3][:1]),
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_view_has_the_checksums_of_its_copy(small_blocks, dtype):
    for view in views_of(dtype):
        copy = torch.empty(view.shape, dtype=dtype).copy_(view)
        assert torch.equal(row_checksums(view), row_checksums(copy))
        assert hash_contents(view) == hash_contents(copy)


def test_a_negated_view_has_the_checksums_of_its_values():
    view = torch.randn(3, 4, dtype=torch.complex64).conj().imag
    assert view.is_neg()
    assert torch.equal(row_checksums(view), row_checksums(view.resolve_neg()))


@each_width
@pytest.mark.parametrize("columns", [3, 8, 101])
def test_a_copy_of_some_rows_has_the_checksums_of_those_rows(small_blocks, dtype, columns):
    tensor = (torch.rand(23, columns) * 255).to(dtype)
    assert torch.equal(row_checksums(tensor[5:18].clone()), row_checksums(tensor)[5:18])


def test_a_checksum_is_the_exact_weighted_sum_of_the_words():
    row = torch.randint(-(2**31), 2**31, (1000,), dtype=torch.int32)
    weights = fingerprints._weights(row.device).tolist()
    total = sum(word * weight for word, weight in zip(row.tolist(), weights, strict=False))
    assert row_checksums(row).item() % 2**64 == total % 2**64


def test_known_checksums_stand_for_their_tensor(small_blocks, monkeypatch):
    monkeypatch.setattr(fingerprints, "_can_hash_directly", lambda tensor: False)
    tensor = torch.randn(7, 5)
    expected, known = fingerprint({"a": tensor}), {"a": row_checksums(tensor)}
    assert fingerprint({"a": tensor.zero_()}, known) == expected


class Allocations(TorchDispatchMode):
    """Records the size of each tensor that an operation makes in new memory."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.sizes.append(result.nbytes)
        return result


@pytest.mark.parametrize("shape", [(1 << 28,), (1 << 14, 1 << 14), (2, 1 << 14, 1 << 13)], ids=str)
@pytest.mark.parametrize("strided", [False, True])
def test_checksums_stay_on_the_device_and_take_little_memory(shape, strided):
    """The meta device has no data, so it also shows that nothing waits for a value."""
    tensor = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    with Allocations() as allocations:
        checksums = row_checksums(tensor[..., ::2] if strided else tensor)
    assert checksums.is_meta
    assert max(allocations.sizes) <= 32 << 20


def test_a_fingerprint_leaves_copy_on_write_memory_and_the_random_state_alone(either_method):
    tensor = torch.ones(100, 100)
    clone, address = private_api.copy_on_write(tensor)
    random_state = torch.get_rng_state()
    fingerprints._weights.cache_clear()
    fingerprint({"weight": clone})
    assert private_api.read_only_address(clone) == private_api.read_only_address(tensor) == address
    assert torch.equal(torch.get_rng_state(), random_state)
