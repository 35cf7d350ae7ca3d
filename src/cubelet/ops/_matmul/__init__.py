"""Matrix products: `call` checks and prepares, `plans` chooses, and each schedule has a module."""
