"""Expecting one particular fault of stock IREE."""

import re
from contextlib import contextmanager

import pytest

WRONG_VALUES = "Arrays are not equal|Not equal to tolerance"


@contextmanager
def known_fault(raises, symptom):
    """An expected failure only if the error shows `symptom`. Any other error fails, and so does none."""
    try:
        yield
    except raises as error:
        if not re.search(symptom, str(error)):
            raise
        pytest.xfail(f"a fault of stock IREE: {symptom}")
    pytest.fail("IREE has mended this fault")
