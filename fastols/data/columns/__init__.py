"""Columns at hand: their kinds, and how kernels read them."""
