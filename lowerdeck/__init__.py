"""Compile TOSA, TFLite and Core ML models with IREE, run them, and cross-check the results.

The names below are the public interface. Every subpackage, and every name with an underscore, is internal.
"""

from ._checking.check import check
from ._checking.report import Report
from ._compile import compile
from ._model import Model, load
from .core.graph import Error
from .core.version import VERSION
from .runtime.artifact import Artifact
from .runtime.session import Session

__version__ = VERSION
__all__ = ["Artifact", "Error", "Model", "Report", "Session", "check", "compile", "load"]
