"""Numerical kernels, SIMD vectors, and tables stored as blocks of rows."""
