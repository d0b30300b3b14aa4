"""The composites' formulas, in registers."""

import operator

from ...core.composites import Algebra
from ..ir.numbers import Num
from .transcendental import sigmoid

REGISTERS = Algebra[Num](operator.mul, Num.fma, Num.clip, sigmoid, lambda x: x.apply("math.tanh"))
