"""Custom terms that use only the public name `rankframe.Term`, against least squares."""

import numpy as np
import pandas as pd

import rankframe as rf


class DoseTerm(rf.Term):
    """One slope on the passthrough column "dose", common to all columns."""

    kind = "dose"
    side = "row"
    n_features = 1

    def effects(self, schema):
        yield self.Effect("dose", 0, schema.effect_scale)

    def features(self, partition, cells):
        return partition.table[["dose"]].to_numpy()


class DoseByPositionTerm(rf.Term):
    """One slope on the product of the dose and the position of the column in the table."""

    kind = "dose by position"
    side = "cell"
    n_features = 1

    def effects(self, schema):
        yield rf.Term.Effect("dose x position", 0, schema.effect_scale)

    def features(self, partition, cells):
        doses = partition.table["dose"].to_numpy()
        return (doses[cells.rows] * cells.columns).reshape(-1, 1)


def test_custom_row_and_cell_terms_equal_least_squares():
    rng = np.random.default_rng(0)
    doses = rng.normal(size=(100, 1))
    positions = np.arange(1, 5)
    responses = 3 + 2 * doses - 0.5 * doses * positions + rng.normal(size=(100, 4))
    table = pd.DataFrame(np.c_[doses, responses], columns=["dose", 2001, 2002, 2003, 2004])
    model = rf.Loris(
        {"dose": "passthrough"},
        interaction_penalty=np.inf,
        effect_penalty=0,
        row_effects=None,
        column_effects=None,
        tol=1e-10,
    )
    model.fit(table, terms=[DoseTerm(), DoseByPositionTerm()])

    design = np.c_[np.ones(responses.size), np.repeat(doses, 4), (doses * positions).ravel()]
    expected, *_ = np.linalg.lstsq(design, responses.ravel())
    effects = model.effects_.set_index("name")["effect"]
    np.testing.assert_allclose(effects[["intercept", "dose", "dose x position"]], expected, 1e-4)
