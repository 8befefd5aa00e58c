"""From a formula, or lists of names, to the columns of a model."""
