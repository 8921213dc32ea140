"""The convex model: imputation from the LORIS optimum, and multiple imputation by its bootstrap.

Each imputation has three sources of variation:

1. `bootstrap` refits the column parameters at the same penalties with exponential row weights,
   which is Rubin's Bayesian bootstrap. Weighting whole rows allows for correlation within a row.
2. Given those, `row_posterior` draws each row's parameters from their Laplace approximation.
3. Each cell is drawn from its family, at the variance that `dispersion` estimates.
"""
