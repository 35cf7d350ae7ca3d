"""PyTorch's own samples of its operators: none may be wrong, or fail where eager does not."""

import subprocess
import sys

import pytest

SOME = "add sum gather softmax sort index_put bmm nn.functional.layer_norm linalg.inv".split()


def sweep(*arguments):
    command = [sys.executable, "-m", "tools.op_db", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_few_operators():
    report = sweep(*SOME, "--samples", "2")
    assert [line for line in report.splitlines() if line.startswith("fall back:")] == [
        "fall back: linalg.inv"
    ]
    assert report.splitlines()[-1].split()[:2] == ["all", str(len(SOME))]


@pytest.mark.full
def test_what_eager_refuses_is_refused():
    sweep("--inputs", "errors")


@pytest.mark.full
def test_a_product_and_its_bias_round_once():
    sweep("addmm", "nn.functional.multi_head_attention_forward", "--dtype", "bfloat16")


@pytest.mark.full
@pytest.mark.parametrize("part", range(1, 9))
def test_every_operator(part):
    sweep("--samples", "1", "--part", str(part), "8")
