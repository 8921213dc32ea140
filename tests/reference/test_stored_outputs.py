"""The default models reproduce their stored outputs."""

import json

import numpy as np
import pytest

from tests.reference.cases import CASES, OUTPUT_DIRECTORY, compute_outputs, describe_platform


@pytest.mark.parametrize("case_name", CASES)
def test_outputs_match_stored_values(case_name):
    stored = json.loads((OUTPUT_DIRECTORY / f"{case_name}.json").read_text())
    outputs = compute_outputs(case_name)
    is_same_platform = stored.pop("platform") == describe_platform()
    assert outputs.keys() == stored.keys()
    if not is_same_platform:
        # Other vector instructions round differently, and may flip the sign of an eigenvector
        # that transforms random numbers.
        stored.pop("sampled", None)
    tolerance = 1e-7 if is_same_platform else 1e-3
    for name, expected in stored.items():
        scale = np.nanmax(np.abs(expected))
        np.testing.assert_allclose(outputs[name], expected, 0, tolerance * scale, err_msg=name)
