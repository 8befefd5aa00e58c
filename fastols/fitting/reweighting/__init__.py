"""Fits by reweighting: least squares finds the rank and the start, and a loop does the rest."""
