import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from laggard.analysis.replay.profile import median


@given(st.lists(st.sampled_from([0.0, 0.0, 1.0, 2.5, -4.0, np.nan]), max_size=12))
def test_the_median_of_tied_and_missing_values_is_numpy_s(values):
    known = [value for value in values if not np.isnan(value)]
    assert median(np.array(values)) == (np.median(known) if known else 0.0)
