"""Imputation models, multiple imputation, diagnostics and pooling."""
