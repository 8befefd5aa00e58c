"""Fits to more rows, from the states of fits to fewer."""
