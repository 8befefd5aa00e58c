"""Subset searches and penalised fits."""
