"""Choosing and shrinking terms, from the fitted states alone."""
