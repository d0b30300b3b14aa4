"""Finding the op at fault, by compiling and running parts of a graph."""

from .fault import Fault
from .parts import Part
from .search import Search, growth
from .trials import Bench, Step, Trial

__all__ = ["Bench", "Fault", "Part", "Search", "Step", "Trial", "growth"]
