"""Reading `.npy` files that cannot be trusted."""

import io
import math
import warnings
from tokenize import TokenError

import numpy as np

from ..graph.errors import InvalidInput

# numpy's header parser raises any of these for a damaged file.
DAMAGE = (ValueError, TypeError, EOFError, OverflowError, SyntaxError, TokenError, RuntimeError, LookupError)
MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 1 << 14


def read(content: bytes) -> np.ndarray:
    """The header's claims are checked against the file's size, so nothing is allocated on its word."""
    # numpy writes float8_e5m2 under a name that it cannot read.
    head = io.BytesIO(content[:_HEADER_BYTES].replace(b"'<f1'", b"'|V1'", 1))
    is_first_version = np.lib.format.read_magic(head) == (1, 0)
    read_header = (
        np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    )
    with warnings.catch_warnings(action="ignore"):
        shape, is_fortran, dtype = read_header(head)
    if dtype.hasobject:
        raise InvalidInput("it holds pickled Python objects, which are never loaded; save a numeric array")
    count, stored = math.prod(shape), len(content) - head.tell()
    if min(shape, default=0) < 0 or not dtype.itemsize or count * dtype.itemsize != stored:
        raise InvalidInput(f"its header says {dtype}{list(shape)}, but {stored} bytes of data follow")
    array = np.frombuffer(content, dtype, count, head.tell()).reshape(shape, order="F" if is_fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C")
