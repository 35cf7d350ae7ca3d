"""Continue a text with GPT-2, written in `cubelet.array` alone.

    python examples/gpt2.py "a prompt" [-n TOKENS] [--model NAME_OR_FOLDER] [--device NAME]

The model is ordinary array code, and Cubelet fuses it: a layer norm or a softmax is one kernel, and
a bias, an activation or a residual sum rides on its matrix product. The keys and values of earlier
tokens wait in a cache of fixed size. So the step from one token to the next always makes the same
launches, which a graph records once and then replays.
"""

import argparse
import json
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import huggingface_hub
import ml_dtypes  # noqa: F401 (It lets safetensors give NumPy arrays of bf16.)
import numpy as np
import safetensors
import tokenizers

import cubelet as cb
from cubelet import array as xp

FILES = CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"


@dataclass(frozen=True)
class Model:
    """`weights` has arrays under the names that Hugging Face's files use."""

    weights: dict
    layers: int
    heads: int
    epsilon: float

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, x, name):
        centred = x - xp.mean(x, axis=-1, keepdims=True)
        scale = 1 / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + self.epsilon)
        return centred * scale * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attend(self, x, name, positions, hidden, cache):
        """`cache` has the keys and the values, each with a row for each head and position."""
        parts = xp.reshape(self.linear(x, f"{name}.c_attn"), (len(x), 3, self.heads, -1))
        parts = xp.permute_dims(parts, (1, 2, 0, 3))
        cache[:, :, positions] = parts[1:]
        scores = parts[0] @ cache[0].mT / math.sqrt(parts.shape[-1])
        mixed = softmax(xp.where(hidden, -math.inf, scores)) @ cache[1]
        return self.linear(xp.reshape(xp.permute_dims(mixed, (1, 0, 2)), x.shape), f"{name}.c_proj")

    def next_token(self, tokens, positions, caches):
        """The likeliest token after these, as an array of one."""
        words, places = self.weights["wte.weight"], self.weights["wpe.weight"]
        x = xp.take(words, tokens, axis=0) + xp.take(places, positions, axis=0)
        hidden = positions[:, None] < xp.arange(caches[0].shape[2], dtype=xp.int32)
        for layer, cache in enumerate(caches):
            h = f"h.{layer}"
            x = x + self.attend(self.norm(x, f"{h}.ln_1"), f"{h}.attn", positions, hidden, cache)
            wide = gelu(self.linear(self.norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc"))
            x = x + self.linear(wide, f"{h}.mlp.c_proj")
        return xp.astype(xp.argmax(self.norm(x[-1:], "ln_f") @ words.T, axis=-1), xp.int32)

    def generate(self, prompt, count):
        """Yields `count` tokens that follow the prompt's, each the likeliest."""
        width = self.weights["wte.weight"].shape[1]
        shape = 2, self.heads, len(prompt) + count - 1, width // self.heads
        caches = [cb.zeros(shape) for _ in range(self.layers)]
        positions = xp.arange(len(prompt), dtype=xp.int32)
        token = self.next_token(xp.asarray(prompt, dtype=xp.int32), positions, caches)
        position = positions[-1:] + 1
        yield token.numpy().item()
        with cb.Graph() as step:
            token[...] = self.next_token(token, position, caches)
            position += 1
        for _ in range(count - 1):
            step.replay()
            yield token.numpy().item()


def softmax(x):
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def gelu(x):
    return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


# The rest reads the model's files and the command line.


def fail(message: str) -> NoReturn:
    sys.exit(f"gpt2: {message}")


def locate(name):
    """The folder itself, or else the one to which Hugging Face's model was downloaded."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(FILES)))
    except Exception as error:
        fail(f"{name} is not a folder, and cannot be downloaded: {str(error).splitlines()[0]}")


def read(path, reader):
    if not path.is_file():
        fail(f"{path} is missing")
    try:
        return reader(path)
    except (cb.Error, MemoryError):
        raise
    except Exception as error:  # The tokenizer's errors have no class of their own.
        fail(f"{path} is damaged or cut short: {error}")


def weight_shapes(config):
    width = config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    layer = {
        "ln_1": (width,),
        "ln_2": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    parts = {f"h.{k}.{name}": s for k in range(config["n_layer"]) for name, s in layer.items()}
    parts["ln_f"] = (width,)
    return {
        "wte.weight": (config["vocab_size"], width),
        "wpe.weight": (config["n_positions"], width),
        **{f"{name}.weight": shape for name, shape in parts.items()},
        **{f"{name}.bias": shape[-1:] for name, shape in parts.items()},
    }


def read_config(path):
    config = json.loads(path.read_text(encoding="utf-8"))
    written_for = {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    for key, value in written_for.items():
        if config.get(key, value) != value:
            fail(f"{path} has {key} = {config[key]!r}, but this program needs {value!r}")
    return config, weight_shapes(config)


def read_weights(path, shapes):
    weights = {}
    with safetensors.safe_open(path, "numpy") as file:
        stored = {name.removeprefix("transformer."): name for name in file.keys()}
        for name, shape in shapes.items():
            if name not in stored or (found := file.get_tensor(stored[name])).shape != shape:
                fail(f"{path} has no weight {name} of shape {shape}")
            weights[name] = xp.asarray(found.astype(np.float32, copy=False))
    return weights


def load(folder):
    """The model, on the default device, and its configuration."""
    config, shapes = read(folder / CONFIG, read_config)
    weights = read(folder / WEIGHTS, lambda path: read_weights(path, shapes))
    epsilon = config.get("layer_norm_epsilon", 1e-5)
    return Model(weights, config["n_layer"], config["n_head"], epsilon), config


def parse(argv):
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("prompt")
    parser.add_argument("-n", type=int, default=40, metavar="TOKENS", help="default: 40")
    parser.add_argument("--model", default="openai-community/gpt2", metavar="NAME_OR_FOLDER")
    parser.add_argument("--device", metavar="NAME", help="such as cpu or vulkan")
    options = parser.parse_args(argv)
    if options.n < 1:
        fail(f"-n must be at least 1, not {options.n}")
    return options


def run(options):
    folder = locate(options.model)
    tokenizer = read(folder / TOKENIZER, lambda path: tokenizers.Tokenizer.from_file(str(path)))
    model, config = load(folder)
    end, room = config.get("eos_token_id"), config["n_positions"]
    prompt = tokenizer.encode(options.prompt).ids or [config.get("bos_token_id") or 0]
    if len(prompt) + options.n > room:
        fail(f"the prompt's {len(prompt)} tokens and {options.n} more pass the model's {room}")
    print(options.prompt, end="", flush=True)
    stream, times = tokenizers.decoders.DecodeStream(), []
    for token in model.generate(prompt, options.n):
        times.append(time.perf_counter())
        if token == end:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    # The first two tokens wait for their kernels to compile.
    if len(times) > 2:
        rate = (len(times) - 2) / (times[-1] - times[1])
        print(f"{rate:.1f} tokens a second on {cb.device().name}", file=sys.stderr)


def main(argv=None):
    options = parse(argv)
    try:
        with cb.device(options.device):
            run(options)
    except cb.Error as error:
        fail(error.message)


if __name__ == "__main__":
    main()
