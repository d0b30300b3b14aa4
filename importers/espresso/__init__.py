"""Reads Apple's Espresso networks: a compiled Core ML folder (`.mlmodelc`), or a bare `.net` file.

Only `emit` and its helpers need the compiler.
"""

from ..coreml.folder import recognises
from .loading import load, survey

__all__ = ["load", "recognises", "survey"]
