import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo gives up on a function that it has compiled many times."""
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def here(device):
    """New tensors are where the device's kernels can take them."""
    with torch.device("cuda" if device.name.startswith("cuda") else "cpu"):
        yield {"device": device}
