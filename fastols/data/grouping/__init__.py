"""Comparing keys, and bringing each group's rows together."""
