import numpy as np
import pytest

import jaxopt_notes as jn
from tests.fixtures.record_torch_optimizers import CASES, EVERY, FILE
from tests.helpers import trajectory


@pytest.mark.parametrize("index", range(len(CASES)), ids=[name for name, _ in CASES])
def test_follows_recorded_torch_trajectory(index, float64):
    name, settings = CASES[index]
    with np.load(FILE) as recorded:
        path = trajectory(getattr(jn.like_torch, name.lower())(**settings), recorded["gradients"])
        expected = recorded["paths"][index]
    np.testing.assert_allclose(path[EVERY - 1 :: EVERY], expected, rtol=0, atol=1e-10)
