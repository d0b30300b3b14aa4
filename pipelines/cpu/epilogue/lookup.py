"""TABLE in a kernel's epilogue."""

import functools
import operator

import numpy as np

from ...ir import vectors
from ...ir.numbers import Num, call_intrinsic
from ..frame import Buffer
from .avx512 import LANES, by_vectors

_ROW = 16
_STEPS = 8


def gather(table: Buffer, positions: Num) -> Num:
    if positions.lanes is None:
        return table.read(positions.to("index"))
    picked = [table.load(vectors.lane(positions, lane).to("index")) for lane in range(positions.lanes)]
    return vectors.from_scalars(picked).to("i32")


def as_shuffle_rows(table: np.ndarray) -> np.ndarray:
    """A table of 256 bytes as [steps, sign, 16], each row XORed with the one before it."""
    rows = table.reshape(2, _STEPS, _ROW)[::-1].swapaxes(0, 1)
    return rows ^ np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])


def shuffle_lookup(rows: Buffer, x: Num) -> Num:
    """x86's byte shuffle picks from 16 entries, and gives zero for a negative index.

    Counting the index down by 16 at each step meets every row up to its own, and their XOR is its entry.
    One half of the vector serves the inputs that are negative, and the other half the rest.
    """
    lanes, results = vectors.lanes_of(x), []
    for start in range(0, lanes, _ROW):
        values = vectors.part(x, start, _ROW).to("i8")
        position, picked = vectors.join([values, values ^ -128]), []
        for step in range(_STEPS):
            row = rows.load(step * 2 * _ROW, 2 * _ROW)
            picked.append(call_intrinsic("llvm.x86.avx2.pshuf.b", [row, position], "i8", 2 * _ROW))
            position = call_intrinsic("llvm.ssub.sat", [position, position.like(_ROW)], "i8", 2 * _ROW)
        both = functools.reduce(operator.xor, picked)
        results.append(vectors.part(both, 0, _ROW) ^ vectors.part(both, _ROW, _ROW))
    return vectors.part(vectors.join(results), 0, lanes).to("i32")


def as_words(table: np.ndarray) -> np.ndarray:
    """A table of 256 bytes as 64 words. An input's low six bits pick the word, and its top two the byte."""
    return np.ascontiguousarray(np.roll(table, 128).astype(np.int8).reshape(4, 64).T[:, ::-1]).view(np.int32)


def permute_lookup(words: Buffer, x: Num) -> Num:
    """AVX-512 picks each lane from the 32 words of two registers."""

    def of_vector(own: Num) -> Num:
        halves = [(words.load(at, LANES), own, words.load(at + LANES, LANES)) for at in (0, 2 * LANES)]
        low, high = (
            call_intrinsic("llvm.x86.avx512.vpermi2var.d.512", half, "i32", LANES) for half in halves
        )
        return ((own & 32).equals(0).select(low, high) << ((own >> 3) & 24)) >> 24

    return by_vectors(of_vector, x)
