"""Operations that TOSA lacks, as importers and back ends agree on them.

A composite is a call to a private function whose body is portable. The function's `NAME_ATTRIBUTE` names the
composite, so that a back end can put a kernel in the call's place. The oracle imports nothing from here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

NAME_ATTRIBUTE = "lowerdeck.composite"

Value = TypeVar("Value")


@dataclass(frozen=True)
class Algebra(Generic[Value]):
    """Float arithmetic on whole tensors or in registers, so that one formula serves both."""

    multiply: Callable[[Value, Value], Value]
    multiply_add: Callable[[Value, Value | float, Value | float], Value]
    clamp: Callable[[Value, float, float], Value]
    sigmoid: Callable[[Value], Value]
    tanh: Callable[[Value], Value]
