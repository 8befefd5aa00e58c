"""Least squares with absorbed effects."""
