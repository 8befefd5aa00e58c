"""Passes over the rows, and the states and estimates that they give."""
