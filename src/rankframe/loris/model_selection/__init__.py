"""Selection of the penalties, by cross-validation or the quantile universal threshold."""
