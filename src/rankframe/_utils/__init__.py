"""Argument validation, messages, labels, threads, memory limits and kernel compilation."""
