"""Least squares: rows to states, and states to estimates."""
