"""Runs PyTorch's own operator samples through `torch.compile(backend="cubelet")`, against eager.

python -m tools.op_db --help
"""
