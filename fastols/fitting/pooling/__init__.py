"""Partial pooling: a random-coefficients model of a batch, from its states alone."""
