"""Backend-independent chart specifications, rendered by Matplotlib or as SVG in the reports."""
