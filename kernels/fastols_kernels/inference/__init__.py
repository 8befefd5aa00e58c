"""Residuals, robust covariances, tests and tail probabilities."""
