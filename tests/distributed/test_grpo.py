"""scripts/grpo.py and distill.py as a user starts them, on a tiny model whose words are numbers."""

import contextlib
import io
import json
import math
import pathlib
import runpy

import pytest
import torch
from pool import torchrun
from torch.distributed.device_mesh import DeviceMesh

SCRIPT = pathlib.Path(__file__).parents[2] / "scripts" / "grpo.py"
EPOCHS = 6

pytestmark = pytest.mark.own_processes


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tiny")
    words = ["<end>", "<unknown>", "+", "=", *map(str, range(1, 19))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template="{{ messages[-1].content }}"
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(words), tie_word_embeddings=True, eos_token_id=0, initializer_range=0.05, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def log(checkpoint):
    flags = [f"--model={checkpoint}", "--steps=3", f"--epochs={EPOCHS}", "--prompts=4", "--group-size=64"]
    status, output = torchrun(SCRIPT, *flags, "--lr=3e-3", CUDA_VISIBLE_DEVICES="")
    assert status == 0, output
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@pytest.mark.slow
def test_on_policy_ratios_are_one_and_unfiltered_ones_are_not(log):
    fresh = [line for line in log if line["epoch"] == 0]
    assert len(fresh) == 3
    for line in fresh:
        assert line["tokens"] > 500
        assert math.expm1(line["max_abs_error"]) < 1e-4
        assert line["outside_rate"] == line["non_finite_rate"] == 0
        assert line["unfiltered_ratio"] < 0.95


@pytest.mark.slow
def test_ratios_and_gradients_stay_finite_when_the_policy_leaves_its_samples_behind(log):
    stale = [line for line in log if line["epoch"] == EPOCHS - 1]
    assert all(line["outside_rate"] > 0 and line["max_abs_error"] > 0.1 for line in stale)
    for line in log:
        assert all(map(math.isfinite, line.values()))
        assert line["non_finite_rate"] == 0
        assert line["grad_norm"] > 0


def tied_gradients(group, checkpoint):
    from transformers import AutoModelForCausalLM

    ids = torch.randint(22, (3, 7), generator=torch.Generator().manual_seed(0))
    mesh = DeviceMesh.from_group(group, "cpu")
    worker = runpy.run_path(str(SCRIPT))["Worker"](checkpoint, {"do_sample": True, "top_k": 0}, mesh)
    worker.score(ids, torch.ones_like(ids)).logprobs.sum().backward()
    whole = AutoModelForCausalLM.from_pretrained(checkpoint)
    whole(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum().backward()

    head = worker.model.lm_head.weight
    assert head.to_local().shape == (11, 32)
    torch.testing.assert_close(head.grad.full_tensor(), whole.lm_head.weight.grad, atol=1e-4, rtol=1e-5)


@pytest.mark.sizes(2)
def test_the_sharded_head_stays_tied_to_the_embedding(pool, size, checkpoint):
    pool.run(size, tied_gradients, checkpoint)


def losses(group, checkpoint, flags):
    script = runpy.run_path(str(SCRIPT))
    flags = [*flags, f"--model={checkpoint}", "--steps=2", "--epochs=2", "--group-size=32", "--lr=1e-3"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        script["train"](script["parse_arguments"](flags), DeviceMesh.from_group(group, "cpu"))
    return [[line["loss"], line["grad_norm"]] for line in map(json.loads, output.getvalue().splitlines())]


@pytest.mark.slow
def test_the_fused_head_trains_to_the_same_losses(pool, checkpoint):
    unfused, fused = (pool.run(pool.size, losses, checkpoint, flags)[0] for flags in ([], ["--fused-head"]))
    assert len(unfused) == 4
    assert all(abs(loss) > 1e-4 for loss, _ in unfused[1:])
    torch.testing.assert_close(fused, unfused, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_distillation_lowers_the_divergence(checkpoint):
    flags = [f"--teacher={checkpoint}", "--noise=3", "--steps=12", "--tokens=12", "--lr=5e-3"]
    status, output = torchrun(SCRIPT.with_name("distill.py"), *flags, CUDA_VISIBLE_DEVICES="")
    assert status == 0, output
    values = [json.loads(line)["divergence"] for line in output.splitlines() if line.startswith("{")]
    assert len(values) == 12 and 0 < max(values[-3:]) < values[0] / 2
