"""What an importer is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .nodes import Graph, Shape
from .signature import Signature


@dataclass(frozen=True)
class LoadOptions:
    # Shapes that the user stated. An unknown name, or a shape that the model cannot take, is an error.
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    # Shapes of the arrays at hand. They settle what the file leaves open, and may differ by axes of size 1.
    shape_hints: Mapping[str, Shape] = field(default_factory=dict)
    # Tensors to return in place of the model's own outputs.
    outputs: Sequence[str] = ()
    random_weights: int | None = None


@dataclass(frozen=True, eq=False)
class Network:
    """A validated graph. The signature's specs stand in the order of the graph's inputs and outputs."""

    # "tosa" or "espresso": which operators the graph is made of.
    dialect: str
    graph: Graph
    signature: Signature


@dataclass(frozen=True)
class Survey:
    """What can be said of a file, even one that cannot run. Unknown parts are None."""

    format: str
    version: str
    signature: Signature | None
    ops: Mapping[str, int]
    parameters: int | None
    multiply_adds: int | None
    unsupported: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
