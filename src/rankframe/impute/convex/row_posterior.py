"""The posterior of a block's rows under the convex objective, and draws of their cells."""

from dataclasses import dataclass

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe._linalg.linear_systems import BatchedCholesky
from rankframe.loris.model_selection.row_weights import RowDispersionModel, SiteYearBlockFit
from rankframe.loris.objective.families import Family, draw_poisson
from rankframe.loris.solvers.problem import ColumnParameters
from rankframe.loris.solvers.rows import RowSolver, predict_link_scale

MIN_DISPERSION = float(np.finfo(float).eps)


def is_poisson(family: Family) -> bool:
    return family.is_count and not family.has_size


@dataclass(frozen=True)
class Dispersion:
    """A cell's variance is its family's, times a factor for its column and one for its row."""

    by_column: Array
    row_model: RowDispersionModel | None
    """For a table of Poisson counts, whose rows differ widely. In other tables all rows have 1."""
    weighted_mean: float = 1.0
    """The mean of dispersion times loss weight over the observed cells. Divided by it, the
    objective is a negative log posterior."""
    overdispersion: float = 0.0
    """For a table of Poisson counts, the k in a further variance of k * mean^2."""

    def compute_by_cell(self, block: Block) -> Array:
        layout = block.layout
        by_row = np.ones(layout.n_rows)
        if self.row_model is not None:
            site_year_fit = SiteYearBlockFit(block, self.row_model.column_parameters)
            by_row = site_year_fit.estimate_dispersions(self.row_model.base_dispersion)
        return layout.broadcast_rows(by_row) * layout.broadcast_columns(self.by_column)


class RowPosterior:
    """The Laplace approximation for the parameters [U, a] of a block's rows, given the columns'.

    A row's precision is the Hessian of its objective, over its mean weighted dispersion.

    Attributes:
        link_variances: The cell array of posterior variances of X, in the columns with a log link.
    """

    def __init__(
        self, block: Block, column_parameters: ColumnParameters, dispersion: Dispersion
    ) -> None:
        layout = block.layout
        self._solver = RowSolver(block, None, column_parameters)
        self._overdispersion = dispersion.overdispersion
        self._cell_dispersions = dispersion.compute_by_cell(block)
        self._variables = self._solver.get_variable_slice()
        self.link_variances = np.zeros(layout.shape)
        if not self._variables.stop:
            return
        row_dispersions = divide_or_default(
            layout.sum_by_row(self._solver.weights * self._cell_dispersions),
            layout.sum_by_row(block.weights > 0),
            dispersion.weighted_mean,
        )
        self._row_scales = np.sqrt(row_dispersions)[:, None]
        _, hessians, penalty_curvature = self._solver.linearize(self._variables)
        self._cholesky = BatchedCholesky(hessians, penalty_curvature)
        has_log_link = column_parameters.likelihood.get_column_mask(
            lambda family: family.is_count or family.is_nonnegative_continuous
        )
        if has_log_link.any():
            variances = (
                layout.broadcast_rows(row_dispersions) * self._solver.compute_link_variance()
            )
            self.link_variances = variances * layout.broadcast_columns(has_log_link)

    def draw_link(self, rng: np.random.Generator) -> Array:
        """Draw the rows' parameters, and return the cell array of X."""
        solver = self._solver
        row_parameters = solver.row_parameters.copy()
        if self._variables.stop:
            normals = rng.standard_normal(row_parameters[:, self._variables].shape)
            deviations = self._row_scales * self._cholesky.solve(normals, forward=False)
            row_parameters[:, self._variables] += deviations
        link = predict_link_scale(solver.block, row_parameters, solver.column_parameters)
        # Under a log link, the exponential of the mode is close to the posterior mean, as for a
        # gamma distribution. The lognormal correction keeps the draws centred on the convex fit.
        return link - self.link_variances / 2

    def draw_values(self, rng: np.random.Generator) -> Array:
        """Draw the rows' parameters, and then a value for each cell."""

        def draw_cells(family: Family, link: Array, dispersions: Array) -> Array:
            if not is_poisson(family):
                return family.draw(link, dispersions, rng)
            # A gamma mixture of Poisson distributions has the variance (1 + gamma_scale) * mean.
            means = family.mean(link)
            gamma_scale = np.maximum(dispersions + self._overdispersion * means - 1, MIN_DISPERSION)
            return draw_poisson(rng.gamma(means / gamma_scale, gamma_scale), rng)

        likelihood = self._solver.column_parameters.likelihood
        link = self.draw_link(rng)
        return likelihood.apply(self._solver.layout, draw_cells, link, self._cell_dispersions)
