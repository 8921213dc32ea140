"""The LORIS objective: families, likelihood, design of the main effects, and penalties."""
