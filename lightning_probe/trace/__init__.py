"""Watching every step, and tracing the first NaN."""
