"""Fused attention: `call` checks and prepares, `plans` chooses, and the rest are kernels."""
