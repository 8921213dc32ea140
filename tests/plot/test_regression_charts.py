"""The chart that compares regressions."""

from types import SimpleNamespace

import pandas as pd
import pytest

from rankframe.plot.charts.regression import build_comparison_chart


@pytest.mark.parametrize(("errors", "expected_count"), [([0.08, 0.09], 0), ([0.6, 0.7], 1)])
def test_baseline_is_drawn_only_within_the_scale(errors, expected_count):
    scores = pd.DataFrame({"error": errors, "se": 0.01}, index=["reduced-rank", "sparse"])
    chart = build_comparison_chart(SimpleNamespace(scores=scores, baseline="the means"))
    assert sum(mark.is_dashed for mark in chart.marks) == expected_count
