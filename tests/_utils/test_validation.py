import re

import numpy as np
import pytest

from rankframe._utils.validation import check_n_jobs
from rankframe.errors import InputError


@pytest.mark.parametrize("n_jobs", [None, 1, 4, -1, np.int64(2)])
def test_n_jobs_accepts_none_and_nonzero_integers(n_jobs):
    check_n_jobs(n_jobs)


@pytest.mark.parametrize("n_jobs", [True, False, np.True_, 0, 2.0, "2"])
def test_n_jobs_rejects_booleans_zero_and_nonintegers(n_jobs):
    with pytest.raises(InputError, match=re.escape(f"n_jobs={n_jobs!r} is not valid")):
        check_n_jobs(n_jobs)
