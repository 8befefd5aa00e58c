"""Quantile regression: the simplex method, its screening of many rows, and kernel errors."""
