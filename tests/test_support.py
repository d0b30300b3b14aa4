"""The comparison that most other tests rest on can fail."""

import numpy as np
import pytest

from support.tools import assert_same


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_a_special_value_does_not_widen_the_tolerance(special):
    expected = {"y": np.float32([special, 1, 2])}
    assert_same({"y": np.float32([special, 1.0001, 2])}, expected)
    for wrong in ([special, 1.001, 2], [3e38, 1, 2], [special, np.nan, 2]):
        with pytest.raises(AssertionError):
            assert_same({"y": np.float32(wrong)}, expected)
