"""The chained model: chained equations with predictive mean matching, one model per variable.

Each variable's model stacks three base estimators: the factor model, a ridge regression and
extremely randomised trees.
"""
