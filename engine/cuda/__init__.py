"""The runtime for NVIDIA GPUs. Only `device="cuda"` imports it."""
