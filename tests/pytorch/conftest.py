import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo gives up on a function that it has compiled many times."""
    torch.compiler.reset()
    torch.manual_seed(0)
