import numpy as np
import pytest

from optimizer.runtime.profiles import CORNERS, nearest


@pytest.mark.parametrize(("size", "wanted"), [(1, 2), (4, 2), (20, 0), (32, 1), (33, None)])
def test_a_batch_runs_on_the_profile_that_fits_it_most_closely(size, wanted):
    spans = [(1, 32, 32), (32, 32, 32), (1, 2, 8)]
    given = [{"x": {corner: [n, 3] for corner, n in zip(CORNERS, span, strict=True)}} for span in spans]
    assert nearest(given, {"x": np.zeros((size, 3))}) == wanted
