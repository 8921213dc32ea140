"""The factor model: Bayesian factor analysis, fitted by variational inference.

On the link scale, X is the convex fit's offset and covariate effects plus [u, a, 1] . [v, 1, b],
for a row's factor scores u and effect a, and a column's loadings v and effect b. The rows and the
columns have independent Gaussian posteriors.
"""
