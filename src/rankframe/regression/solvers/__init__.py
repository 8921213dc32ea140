"""Solvers of the multivariate regression Y = X A + E, on arrays without labels.

X has shape (m, p), Y has shape (m, T) and A has shape (p, T). Row j of A holds the coefficients of
predictor j, and the support is the set of predictors whose rows are non-zero. The "correlations"
are X'(Y - XA), which is minus half the gradient of the loss |Y - XA|^2.
"""
