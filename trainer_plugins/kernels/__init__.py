"""Hot loops over raw host memory. NumPy and numba only."""
