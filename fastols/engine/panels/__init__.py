"""Absorbed effects as arrays: tables by level, the links between levels, and their solve."""
