"""Absorbed effects: sums by level, the links between levels, and the solve for their effects."""
