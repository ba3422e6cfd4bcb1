"""Checksums that tell whether tensors have the same bits in the same places.

They decide whether the ranks' replicas are written only once, and whether a copy from a GPU is
sound. A false match would make a resume silently wrong, so they depend on the position of every
value. None of them is stored, so they may change between releases.

A tensor on the CPU is hashed. Copying a tensor from a device to hash it would take too long, so it
is reduced where it lies, to one checksum for each row. The row's bytes are read as 32-bit words,
each word is multiplied by a pseudo-random 64-bit weight for its position, and the products are
added modulo 2**64. Integer arithmetic gives the same result on every device and in every order of
addition. Two different rows have the same checksum with a probability of about 2**-32 at worst,
which is when they differ only in the top bits of their words.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping

import torch
import xxhash

from reprieve.pytorch.io import buffers
from reprieve.util import threads

# The longest run of bytes that has weights of its own. A longer row is cut into such blocks, and
# its checksum is the checksum of the blocks' checksums.
_BLOCK_BYTES = 1 << 20
# How much is multiplied at once. The temporary tensors take a few times as much. On the CPU
# they should stay in the cache, and on a device the number of kernel launches matters more.
_CPU_BATCH_BYTES = 1 << 18
_DEVICE_BATCH_BYTES = 16 << 20
# The most row checksums that a fingerprint computes at once, at 8 bytes each.
_BATCH_ROWS = 1 << 20
# Starting a thread to hash less than this would cost more than it saves.
_BYTES_PER_THREAD = 8 << 20


def fingerprint(
    tensors: Mapping[str, torch.Tensor], known: Mapping[str, torch.Tensor] | None = None
) -> str:
    """Return a digest of the tensors' names, dtypes, shapes and contents.

    `known` has the `row_checksums` of some of the tensors, which are then not read. Equal tensors
    may have different fingerprints if their device types or their memory orders differ.
    """
    known = known or {}
    digest = xxhash.xxh3_128()
    cpu_parts: list[torch.Tensor] = []
    for name, tensor in tensors.items():
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        if name in known:
            _add_checksums(digest, known[name])
        elif _can_hash_directly(tensor):
            if not tensor.is_contiguous():
                # In its own order, a tensor such as a channels-last one is hashed without a copy.
                order = buffers.memory_order(tensor)
                digest.update(repr(order).encode())
                tensor = tensor.permute(order)
            cpu_parts += buffers.split(tensor, buffers.BOUNCE_BYTES)
        elif tensor.ndim < 2:
            _add_checksums(digest, row_checksums(tensor))
        else:
            for rows in tensor.split(_BATCH_ROWS):
                _add_checksums(digest, row_checksums(rows))
    worthwhile_threads = sum(part.nbytes for part in cpu_parts) // _BYTES_PER_THREAD
    workers = min(torch.get_num_threads(), worthwhile_threads)
    digest.update(b"".join(threads.each(hash_contents, cpu_parts, workers)))
    return digest.hexdigest()


def _can_hash_directly(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _add_checksums(digest: xxhash.xxh3_128, checksums: torch.Tensor) -> None:
    on_cpu = checksums.cpu()
    if on_cpu.numel():
        digest.update(buffers.bytes_to_read(on_cpu))


def hash_contents(tensor: torch.Tensor) -> bytes:
    """Return a hash of the tensor's bytes in row-major order, whatever its device and strides."""
    digest = xxhash.xxh3_128()
    for chunk in buffers.BounceBuffer().out_of(tensor):
        digest.update(chunk)
    return digest.digest()


def row_checksums(tensor: torch.Tensor) -> torch.Tensor:
    """Return an int64 for each row, on the tensor's device, without waiting for that device.

    A tensor of fewer than two dimensions counts as one row. A checksum depends only on the row's
    shape and bytes, so it can be compared with that of a copy of some of the rows on the host.
    """
    if tensor.ndim < 2:
        return _checksum(tensor)
    if tensor.nbytes <= len(tensor) * _BLOCK_BYTES:
        return _weighted_sums(tensor)
    return torch.cat([_checksum(tensor[index]) for index in range(len(tensor))])


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Return the checksum of one row of any length, as a tensor of one element."""
    if tensor.nbytes <= _BLOCK_BYTES:
        return _weighted_sums(tensor.unsqueeze(0))
    block_length = _BLOCK_BYTES // tensor.element_size()
    sums = []
    # The parts decide where blocks begin, so the CPU has to use the same size as a device.
    for part in buffers.split(tensor, _DEVICE_BATCH_BYTES):
        flat = part.reshape(-1)
        block_count, remainder = divmod(len(flat), block_length)
        if block_count:
            blocks = flat[: block_count * block_length].view(block_count, block_length)
            sums.append(_weighted_sums(blocks))
        if remainder:
            sums.append(_weighted_sums(flat[-remainder:].unsqueeze(0)))
    return _checksum(torch.cat(sums))


def _weighted_sums(rows: torch.Tensor) -> torch.Tensor:
    """Return the checksums of rows that are at most one block long."""
    if not rows.numel():
        return torch.zeros(len(rows), dtype=torch.int64, device=rows.device)
    sums = torch.empty(len(rows), dtype=torch.int64, device=rows.device)
    batch_bytes = _CPU_BATCH_BYTES if rows.is_cpu else _DEVICE_BATCH_BYTES
    row_bytes = max(4, rows.nbytes // len(rows))  # A shorter row is padded to one word.
    batch_rows = max(1, batch_bytes // row_bytes)
    weights = _weights(rows.device)[: (row_bytes + 3) // 4]
    # All batches use this memory. On the CPU, faulting in new pages would take most of the time.
    products = weights.new_empty((min(batch_rows, len(rows)), len(weights)))
    for start in range(0, len(rows), batch_rows):
        batch = slice(start, start + batch_rows)
        words = _as_words(rows[batch])
        torch.sum(products[: len(words)].copy_(words).mul_(weights), dim=1, out=sums[batch])
    return sums


def _as_words(rows: torch.Tensor) -> torch.Tensor:
    """Return a matrix with the bytes of each row as int32, padded with zeros to a whole word."""
    # A contiguous tensor may have any stride where its size is 1, which view() would refuse.
    flat = rows.resolve_neg().contiguous().as_strided((rows.numel(),), (1,))
    data = flat.view(torch.uint8).view(len(rows), -1)
    if padding := -data.shape[1] % 4:
        data = torch.nn.functional.pad(data, (0, padding))
    elif data.storage_offset() % 4:
        data = data.clone()
    return data.view(torch.int32)


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Return a weight for each word of a block. They come from no generator that training uses."""
    noise = hashlib.shake_128(b"reprieve").digest(2 * _BLOCK_BYTES)
    # With odd weights, a change to a single word always changes the sum.
    return (torch.frombuffer(bytearray(noise), dtype=torch.int64) | 1).to(device)
