"""Solvers of the convex LORIS problem, and the duality gap that certifies their solutions.

The package works on encoded arrays and never sees labels. Its notation is:

    X   the linear predictor of each cell: offset + effects + L
    L   the interaction U V', with row scores U (n_rows, rank) and loadings V (n_columns, rank)
    a   the row effects; the row parameters are [U, a], shape (n_rows, rank + 1)
    G   the gradient of the loss with respect to X
    K   the covariance kernel of the columns

A *cell array* has one value for each cell of a block, in the block's layout. A *pass* maps one
task over all blocks, and a *sweep* is one iteration that updates all parameters.
"""
