"""Covariances, tests, predictions and diagnostics of fitted models."""
