"""The `cpu` runner: the Llama family on Numba kernels."""
