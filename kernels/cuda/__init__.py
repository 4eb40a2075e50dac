"""Kernels for NVIDIA GPUs, written for Numba's CUDA target. `hopper` and `ampere` are the instruction sets."""

import numpy as np

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 reads this name, which NumPy 2.5 removed
