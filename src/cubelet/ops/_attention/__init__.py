"""Fused attention: `call` checks and prepares, `plans` chooses, and `online` has the kernel."""
