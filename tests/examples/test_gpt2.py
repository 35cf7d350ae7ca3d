"""The GPT-2 example: its tokens beside those of `transformers`, and its files."""

import json
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import hub
from examples import gpt2


def greedy(model, prompt, count):
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    return model.generate(torch.tensor([prompt]), pad_token_id=0, **options)[0].tolist()


@pytest.fixture
def tiny(tmp_path):
    """A folder with a small model of random weights, and that model."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 12, "vocab_size": 26}
    config = transformers.GPT2Config(**sizes, initializer_range=1.0, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path)
    letters = {chr(ord("a") + k): k for k in range(26)}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(str(tmp_path / gpt2.TOKENIZER))
    return tmp_path, model


@pytest.mark.sampled
@pytest.mark.parametrize(("prompt", "count"), [([3, 1, 4, 1, 5], 7), ([9], 1)])
def test_its_tokens_are_those_of_transformers(device, tiny, prompt, count):
    folder, peer = tiny
    model, _ = gpt2.load(folder)
    assert prompt + list(model.generate(prompt, count)) == greedy(peer, prompt, count)


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", pytest.param("openai-community/gpt2", marks=pytest.mark.full)]
)
def test_a_published_model_gives_its_text_without_pytorch(name):
    folder, prompt = hub.folder(name), "The best way to make a program fast is"
    program = "import sys; sys.modules['torch'] = None; from examples.gpt2 import main; main()"
    command = [sys.executable, "-c", program, prompt, "--model", name, "-n", "30"]
    done = subprocess.run(command, capture_output=True, text=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert done.stdout == tokenizer.decode(greedy(peer, tokenizer.encode(prompt), 30)) + "\n"
    assert "tokens a second on cpu" in done.stderr


def refusal(folder, *arguments):
    with pytest.raises(SystemExit) as caught:
        gpt2.main(["abc", "--model", str(folder), "-n", "2", *arguments])
    (line,) = caught.value.code.splitlines()
    return line


@pytest.mark.parametrize("name", gpt2.FILES)
def test_a_missing_or_truncated_file_is_named(tiny, name):
    path = tiny[0] / name
    whole = path.read_bytes()
    for size in len(whole) - 3, 10, 0:
        path.write_bytes(whole[:size])
        assert f"{path} is damaged or cut short" in refusal(tiny[0])
    path.unlink()
    assert f"{path} is missing" in refusal(tiny[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 3}, "model.safetensors has no weight h.2.ln_1.weight"),
        ({"n_embd": 8}, "model.safetensors has no weight wte.weight of shape (26, 8)"),
        ({"activation_function": "relu"}, "config.json has activation_function = 'relu'"),
    ],
)
def test_another_architecture_is_refused(tiny, change, message):
    path = tiny[0] / gpt2.CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in refusal(tiny[0])


def test_too_many_tokens_are_refused(tiny):
    assert "3 tokens and 10 more pass the model's 12" in refusal(tiny[0], "-n", "10")
