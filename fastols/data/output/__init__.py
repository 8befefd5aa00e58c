"""Building result tables, and writing them to files or as text."""
