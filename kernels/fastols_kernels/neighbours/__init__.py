"""KD-trees, and the votes of the nearest rows."""
