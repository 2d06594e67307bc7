"""Numba kernels. Each output's arithmetic has a fixed order, whatever the batch or thread count."""
