"""Vectors as wide as the processor's, and reads and writes of raw memory."""
