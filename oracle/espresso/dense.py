"""Matrix products, lookups and the LSTM."""

from collections.abc import Sequence

import numpy as np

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
) -> list[np.ndarray]:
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
        for step in reversed(range(steps)) if direction else range(steps):
            i, f, o, g = np.split(from_input[step] + h @ recurrent, 4, axis=1)
            c = np.clip(gate(f) * c + gate(i) * np.tanh(g), -cell_clip, cell_clip)
            h = y[step, :, direction] = gate(o) * np.tanh(c)
        finals += [h, c]
    return [y if all_steps else np.concatenate(finals[::2], axis=1), *finals]
