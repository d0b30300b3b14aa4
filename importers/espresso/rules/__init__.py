"""The layer types that are understood. Each has an entry here, in the oracle and in the emitter."""

from collections.abc import Callable

from . import dense, movement, pointwise, windows
from .layer import Layer, Result

RULES: dict[str, Callable[[Layer], Result]] = {
    "activation": pointwise.activation,
    "batch_matmul": dense.batch_matmul,
    "batchnorm": pointwise.batchnorm,
    "concat": movement.concat,
    "convolution": windows.convolution,
    "copy": movement.copy,
    "crop": movement.crop,
    "crop_and_resize": windows.crop_and_resize,
    "deconvolution": windows.deconvolution,
    "elementwise": pointwise.elementwise,
    "expand_dims": movement.expand_dims,
    "flatten": movement.flatten,
    "gather_nd": movement.gather_nd,
    "general_concat": movement.general_concat,
    "general_padding": movement.general_padding,
    "general_slice": movement.general_slice,
    "get_shape": movement.get_shape,
    "inner_product": dense.inner_product,
    "load_constant": movement.load_constant,
    "pool": windows.pool,
    "reduce": pointwise.reduce,
    "reshape": movement.reshape,
    "rnn_arch": dense.rnn_arch,
    "scatter_nd": movement.scatter_nd,
    "sequence_concat": movement.sequence_concat,
    "slice": movement.slice_,
    "softmax": pointwise.softmax,
    "softmax_nd": pointwise.softmax_nd,
    "split_nd": movement.split_nd,
    "squeeze": movement.squeeze,
    "transpose": movement.transpose,
    "upsample": windows.upsample,
}
# These become constants of the graph.
CONSTANT_LAYERS = ("get_shape", "load_constant")
CONTROL_FLOW = ("cf_end", "cf_if", "cf_jump", "cf_loop", "phi_virtual")
# The one node that is no layer: an image input's scale and bias.
PREPROCESS = "preprocess"

# Layers that differ in their keys alone, and whose nodes have the same attributes.
RELABELS = ("copy", "expand_dims", "squeeze")
RESHAPES = ("flatten", "reshape")
JOINS = ("concat", "general_concat", "sequence_concat")
SLICES = ("crop", "general_slice", "slice", "split_nd")
MOVES = (*RELABELS, *RESHAPES, *JOINS, *SLICES, "transpose")
