"""Published models through `torch.compile`, with no fallback, beside eager PyTorch."""

import copy

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import hub

TEXTS = ["A kernel is written once, and runs on every device.", "Short ones are padded."]
PLACES = ["cpu", "cuda", pytest.param("vulkan", marks=pytest.mark.full)]


@pytest.fixture
def place(request):
    """Where PyTorch has the tensors, and what compiles a model for the device."""
    name = request.param
    if name != "cpu":
        request.getfixturevalue(name)
    options = {"fallback": False, "device": None if name == "cuda" else name}
    # Eager's own convolutions would round to tf32.
    with torch.backends.cudnn.flags(allow_tf32=False):
        yield (
            "cuda" if name == "cuda" else "cpu",
            lambda model: torch.compile(model, backend="cubelet", fullgraph=True, options=options),
        )


def language_model(kind, name, device):
    folder = hub.folder(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    return kind.from_pretrained(folder).to(device).eval(), batch


def assert_close(found, wanted, name=""):
    """To a ten-thousandth of the largest element."""
    bound = 1e-4 * float(wanted.abs().max())
    torch.testing.assert_close(found, wanted, rtol=0, atol=bound, msg=lambda text: f"{name} {text}")


@pytest.mark.parametrize("place", PLACES, indirect=True)
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
        pytest.param(
            transformers.AutoModelForCausalLM, "distilbert/distilgpt2", marks=pytest.mark.full
        ),
    ],
)
@torch.no_grad()
def test_a_language_model_gives_eagers_results(place, kind, name):
    device, compiled = place
    model, batch = language_model(kind, name, device)
    fused, wanted = compiled(model), model(**batch)[0]
    for _ in range(3):
        assert_close(fused(**batch)[0], wanted)


@pytest.mark.parametrize("place", PLACES, indirect=True)
def test_a_training_step_gives_eagers_gradients(place):
    device, compiled = place
    model, batch = language_model(
        transformers.AutoModelForCausalLM, "distilbert/distilgpt2", device
    )
    model.loss_type = "ForCausalLM"
    exact = copy.deepcopy(model).double()
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    loss = compiled(model)(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    # The model's own loss is always in f32. Eager's softmax over 50,257 words then leaves up to a
    # thousandth of error in a gradient, so the reference is eager in f64.
    logits = exact(**batch, use_cache=False).logits[:, :-1]
    wanted = nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
    wanted.backward()
    assert_close(loss.detach(), wanted.detach().float())
    for name, ours in model.named_parameters():
        assert_close(ours.grad, exact.get_parameter(name).grad.float(), name)


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = 1 + (before != after)
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential(*shortcut * (before != after))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """With the names of timm's weights. Its own class needs torchvision."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


@pytest.mark.parametrize("place", PLACES, indirect=True)
@torch.no_grad()
def test_resnet_gives_eagers_results(place):
    (device, compiled), model = place, ResNet18().eval()
    weights = hub.folder("timm/resnet18.a1_in1k") / "model.safetensors"
    model.load_state_dict(safetensors.torch.load_file(weights))
    images = torch.randn(2, 3, 64, 80, device=device)
    assert_close(compiled(model.to(device))(images), model(images))
