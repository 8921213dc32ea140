"""Conversion, alignment, schema, family inference and encoding of input tables."""
