"""Parsing of month labels."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from rankframe.preprocessing.seasons import MONTH_NAMES, SeasonConfig, parse_month_labels


@pytest.mark.parametrize("length", [3, 4, None])
def test_english_month_names_and_abbreviations_are_parsed(length):
    labels = pd.Index([name[:length] for name in MONTH_NAMES])
    assert parse_month_labels(labels).tolist() == list(range(1, 13))


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("Sept", 9),
        ("Jan.", 1),
        (" DECEMBER ", 12),
        ("Nov-05", 11),
        ("Feb 2005", 2),
        ("07", 7),
        (7.0, 7),
        ("januari", 1),
        ("janv.", 1),
        ("mars", 3),
        ("Juli", 7),
        ("noviembre", 11),
    ],
)
def test_month_label_variants_are_parsed(label, expected):
    assert parse_month_labels(pd.Index([label])).tolist() == [expected]


@pytest.mark.parametrize("label", ["marsh", "decoy", "junk", "maybe", "ju", "Jan/Feb", "13", None])
def test_other_labels_are_not_months(label):
    assert np.isnan(parse_month_labels(pd.Index([label]))).all()


def test_month_selection_rejects_a_word_that_starts_like_a_month():
    assert SeasonConfig.from_options(None, "Nov-Feb", None).months == (11, 12, 1, 2)
    with pytest.raises(rf.InputError, match="'marsh' is not a month"):
        SeasonConfig.from_options(None, "Nov-marsh", None)
