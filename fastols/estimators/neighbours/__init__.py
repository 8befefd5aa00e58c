"""K-nearest-neighbour regression, and its comparison with linear models."""
