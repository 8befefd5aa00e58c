"""The compiled arithmetic behind fastols.

Kernels are serial, release the GIL, and write into arrays that the caller owns.
They know nothing of Arrow, names or formulas. This package is not a public interface.
"""
