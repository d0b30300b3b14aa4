"""Matrix products, lookups and the LSTM."""

from collections.abc import Sequence

import numpy as np

from ...core.graph import DType
from ..jitter import Jitter
from . import pointwise
from .movement import as_indices

_GATES = {"sigmoid": pointwise.sigmoid, "hard_sigmoid": lambda z: np.clip(0.2 * z + 0.5, 0, 1)}


def inner_product(
    x: np.ndarray, *, weights: np.ndarray, bias: np.ndarray | None, activation: str | None, is_lookup: bool
) -> np.ndarray:
    if is_lookup:
        y = weights[:, as_indices(x, weights.shape[1])].T.astype(np.float64)
    else:
        y = x.reshape(-1, weights.shape[1]) @ weights.T.astype(np.float64)
    return pointwise.activation(y if bias is None else y + bias, activation)


def batch_matmul(a: np.ndarray, b: np.ndarray, *, transposed: tuple[bool, bool]) -> np.ndarray:
    return (a.mT if transposed[0] else a) @ (b.mT if transposed[1] else b)


def lstm(
    x: np.ndarray,
    *states: np.ndarray,
    input_weights: Sequence[np.ndarray],
    hidden_weights: Sequence[np.ndarray],
    biases: Sequence[np.ndarray],
    gates: Sequence[str],
    cell_clip: float,
    all_steps: bool,
    jitter: Jitter | None = None,
) -> list[np.ndarray]:
    def rough(exact: np.ndarray) -> np.ndarray:
        """A gate may be computed as (1 + tanh) / 2, whose error does not shrink with it."""
        return jitter.rounded(exact, DType.FP32, jitter.step()) if jitter else exact

    def tanh(z: np.ndarray) -> np.ndarray:
        exact = np.tanh(z)
        return jitter.rounded(exact, DType.FP32, 2 * jitter.step() * np.abs(exact)) if jitter else exact

    steps, batch = x.shape[:2]
    hidden = hidden_weights[0].shape[1]
    initial = [state.reshape(-1, hidden) for state in states] or [np.zeros((1, hidden))] * 4
    y = np.empty((steps, batch, len(gates), hidden))
    finals = []
    for direction, name in enumerate(gates):
        gate = _GATES[name]
        h, c = initial[2 * direction : 2 * direction + 2]
        from_input = x[..., 0, 0] @ input_weights[direction].T.astype(np.float64) + biases[direction]
        recurrent = hidden_weights[direction].T.astype(np.float64)
        if jitter:
            input_sizes = np.abs(x[..., 0, 0]) @ np.abs(input_weights[direction].T) + np.abs(
                biases[direction]
            )
            hidden_sizes = np.abs(recurrent)
            of_inputs = np.broadcast_to(
                jitter.factor_error(np.matmul, x[..., 0, 0], input_weights[direction].T), from_input.shape
            )
        for step in reversed(range(steps)) if direction else range(steps):
            z = from_input[step] + h @ recurrent
            if jitter:
                magnitude = input_sizes[step] + np.abs(h) @ hidden_sizes
                of_factors = of_inputs[step] + jitter.factor_error(np.matmul, h, recurrent)
                z = jitter.rounded(
                    z, DType.FP32, jitter.sum_error(z, magnitude, x.shape[2] + hidden) + of_factors
                )
            i, f, o, g = np.split(z, 4, axis=1)
            c = np.clip(rough(gate(f)) * c + rough(gate(i)) * tanh(g), -cell_clip, cell_clip)
            c = jitter.rounded(c, DType.FP32) if jitter else c
            h = y[step, :, direction] = rough(gate(o)) * tanh(c)
        finals += [h, c]
    return [y if all_steps else np.concatenate(finals[::2], axis=1), *finals]
