"""The parity checker on several ranks: a real vLLM recording, and tiny models with awkward heads."""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from parity_suites.scenes import across
from tiny_models import PARAMS, changed, draw, rescored, tiny_model, write

import nemo_logprobs
from nemo_logprobs.cli import main
from nemo_logprobs.parity import check
from nemo_logprobs.parity.inputs.files import open_inputs
from nemo_logprobs.parity.inputs.read import plan_files
from nemo_logprobs.parity.scoring import passes

V0 = Path(nemo_logprobs.__file__).parent / "data" / "v0_float32.jsonl"


@pytest.mark.own_processes
@pytest.mark.slow
def test_the_demo(tmp_path, capfd):
    rollouts = [json.loads(line) for line in V0.read_text().splitlines()[::4]]  # two of each setting
    path = write(tmp_path / "rollouts.jsonl", rollouts)
    assert main(["parity", path, "--tp", "2", "--json", str(tmp_path / "report.json")]) == 0
    out, err = capfd.readouterr()
    assert out.startswith("MATCH") and "Scoring: 100%" in err

    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (report["format_version"], report["verdict"], report["tp"], report["outside"]) == (
        1,
        "match",
        2,
        0,
    )
    assert report["max_abs_error"] <= 1e-4
    filtered = [row for row in report["settings"] if row["setting"] not in ("T=1", "greedy")]
    assert len(filtered) == 7
    assert all(row["unfiltered_max_abs_error"] > 500 * row["max_abs_error"] for row in filtered)
    assert not report["not_compared"] and report["diagnosis"]["sampler"]["cause"] == "none"
    assert len(out.splitlines()) <= 24
    assert report["tokens"] == sum(len(one["token_ids"]) for one in rollouts)


TINY = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "untied": ("llama", {"tie_word_embeddings": False}),
    "an empty shard": ("llama", {"vocab_size": 4}),
    "soft cap": ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}),
    "scale": ("granite", {"logits_scaling": 3.0}),
    "bias": ("phi", {}),
}


EDITS = {"frequency_penalty": 0.5, "logit_bias": {"100": 3.0}, "min_tokens": 3}


def with_edits(model):
    """Two requests around a token from a tool. The counts restart at the second, and so does min_tokens."""
    ids, logprobs, output = [1, 3], [], []
    for position in range(13):
        logits = model(torch.tensor([ids])).logits[0, -1].double()
        logits -= 0.5 * torch.bincount(torch.tensor(output, dtype=torch.int64), minlength=101)
        logits[100] += 3
        logits[50] -= math.inf if len(output) < 3 else 0
        ids.append(int(logits.softmax(0).multinomial(1)))
        logprobs.append(logits.log_softmax(0)[ids[-1]].item())
        output = [] if position == 6 else [*output, ids[-1]]
    row = {"token_ids": ids[2:], "logprobs": logprobs, "loss_mask": [1] * 6 + [0] + [1] * 6}
    return draw(model, 0)[0] | row | {"sampling_params": EDITS, "eos_token_id": 50}


def at_the_edge(model, name, offset):
    """The likeliest token, under a filter that is `offset` from keeping two tokens, scored as if it did."""
    probs, order = model(torch.tensor([[1, 3]])).logits[0, -1].double().softmax(0).sort(descending=True)
    first, second = probs[:2].tolist()
    value = first - offset if name == "top_p" else second / first * (1 + offset)
    row = {"token_ids": [int(order[0])], "logprobs": [math.log(first / (first + second))]}
    return draw(model, 0)[0] | row | {"sampling_params": {name: value}}


def reports(group, paths, shard_body, also_models=()):
    """Each file's report or refusal."""
    results = {}
    for name, path in paths.items():
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            patch.setattr(passes, "CHUNK_LOGITS", 101 * 17)  # chunks that split a rollout
            try:
                plan = plan_files(*open_inputs(path)[:2], Path(folder, "plan"), {})
                plan.also_models = list(also_models)
                report = check._check(torch.device("cpu"), plan, False, None, group, shard_body)
                results[name] = report and report.to_dict()
            except ValueError as error:
                results[name] = str(error)
    return results


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root, files = tmp_path_factory.mktemp("tiny"), {}
    for name, (kind, options) in TINY.items():
        model = tiny_model(kind, **options)
        model.save_pretrained(root / name)
        files[name] = changed(draw(model, 20) + draw(model, 9, {"min_p": 0.25}, (2,)), model=str(root / name))
        if name in ("an empty shard", "untied"):
            files[f"{name}, hotter"] = rescored(model, files[name][:1], PARAMS | {"temperature": 0.9})

    model = tiny_model(**TINY["untied"][1])
    model.model.save_pretrained(root / "headless")
    good = files["untied"][0]
    logprobs, edited = good["logprobs"], with_edits(model)
    others = {
        "edits": [edited, good, edited],
        "edits left out": [edited | {"sampling_params": {}}],
        "banned": [
            good | {"dtype": None, "sampling_params": PARAMS | {"bad_words": [good["token_ids"][:2]]}}
        ],
        "foreign bias": [good | {"sampling_params": {"logit_bias": {"101": 1}}}],
        "masked": [
            good | {"logprobs": [logprobs[0], None, -50, *logprobs[3:]], "loss_mask": [1, 0, 0] + [1] * 17}
        ],
        "few allowed": [good | {"sampling_params": {"allowed_token_ids": sorted(set(good["token_ids"]))}}],
        "bias left out": [good | {"sampling_params": PARAMS | {"logit_bias": {"7": 9}}}],
        "foreign set": [good | {"sampling_mask": [[5, 101]] * 20}],
        "outside": [good | {"sampling_params": {"top_k": 1}}],
        "near top_p": [at_the_edge(model, "top_p", 5e-6)],
        "far from top_p": [at_the_edge(model, "top_p", 5e-5)],
        "near min_p": [at_the_edge(model, "min_p", 5e-5)],
        "far from min_p": [at_the_edge(model, "min_p", 5e-4)],
        "foreign id": [good, good | {"prompt_token_ids": [101]}],
        "too long": [good | {"prompt_token_ids": [1] * 50}],
        "no model": [good | {"model": str(root / "absent")}],
        "no head": [good | {"model": str(root / "headless")}],
    }
    model.lm_head.weight[0, 0] = math.nan
    model.save_pretrained(root / "broken")
    others["broken"] = [good | {"model": str(root / "broken")}]
    files |= {name: [{"model": good["model"]} | one for one in rows] for name, rows in others.items()}
    return {name: write(root / f"{name}.jsonl", rows) for name, rows in files.items()}


@pytest.fixture(scope="module")
def tiny(pool, paths):
    first, *others = pool.run(min(3, pool.size), reports, paths, False)  # uneven shards
    refusals = {name: text if isinstance(text, str) else None for name, text in first.items()}
    assert all(other == refusals for other in others)
    return first


@pytest.mark.parametrize("name", TINY)
def test_heads(tiny, pool, name):
    assert (tiny[name]["verdict"], tiny[name]["tokens"], tiny[name]["tp"]) == ("match", 29, min(3, pool.size))


@pytest.mark.parametrize("name", ["an empty shard", "untied"])
def test_a_cause_is_fitted_on_shards(tiny, name):
    assert tiny[f"{name}, hotter"]["diagnosis"]["sampler"]["fitted"] == {"temperature": 0.9}


@pytest.mark.sizes(2)
@pytest.mark.slow
def test_experiments_run_on_shards(pool, size, paths, tmp_path):
    root, model = Path(paths["untied"]).parent, tiny_model(**TINY["untied"][1])
    drawn = changed(draw(model, 20, {}, prompt=(1, 1, 3)), model=str(root / "untied"))
    files = {"BOS": changed(drawn, prompt_token_ids=[1, 3])}
    files["checkpoint"] = changed(draw(tiny_model(**TINY["tied"][1]), 20, {}), model=str(root / "untied"))
    (one,) = changed(draw(model, 20, {}, prompt=(1, 5, 6, 7)), model=str(root / "untied"))
    (old := tiny_model(std=0.48, **TINY["untied"][1])).save_pretrained(tmp_path / "old")
    for name, at in {"stale cache": 3, "in flight": 12}.items():
        files[name] = [one | {"logprobs": across(old, model, one, at)}]
    files = {name: write(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    found = pool.run(size, reports, files, False, [str(root / "tied"), str(tmp_path / "old")])[0]
    entries = [report["diagnosis"]["sampler"] for report in found.values()]
    assert [(entry["cause"], entry["confirmed"]) for entry in entries] == [
        ("prompt", True),
        *[("weights", True)] * 3,
    ]

    # A checkpoint that cannot be loaded is refused on every rank.
    for refusals in pool.run(size, reports, {"one": files["checkpoint"]}, False, [str(root / "headless")]):
        assert "lm_head" in refusals["one"]


def share_of_the_weights(group):
    from nemo_logprobs.parity.scoring.model import ShardedModel

    model = tiny_model(num_hidden_layers=3, tie_word_embeddings=True)
    whole = sum(p.numel() for _, p in model.named_parameters(remove_duplicate=False))
    with torch.no_grad():
        ShardedModel(model, torch.device("cpu"), group, shard_body=True)
    return sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters()) / whole


@pytest.mark.sizes(3)
@pytest.mark.slow
def test_the_whole_model_can_be_sharded(pool, size, paths):
    assert max(pool.run(size, share_of_the_weights)) < 0.4
    found = pool.run(size, reports, {name: paths[name] for name in TINY}, True)[0]
    assert [report["verdict"] for report in found.values()] == ["match"] * len(TINY)


@pytest.mark.own_processes
@pytest.mark.slow
def test_one_command_from_nothing_under_torchrun(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(tmp_path)
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=128).save_pretrained(tmp_path)
    flags = (
        f"--model {tmp_path} --engine transformers --top-p 0.9 --max-tokens 4 --json {tmp_path}/report.json"
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*torchrun, "-m", "nemo_logprobs", "parity", *flags.split()]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert (done.returncode, done.stdout.count("MATCH")) == (0, 1), done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["verdict"], report["tp"], report["settings"][0]["setting"]) == ("match", 2, "T=1 p=0.9")


def test_masked_tokens_are_context_only(tiny):
    assert [tiny["masked"][key] for key in ("verdict", "tokens", "masked", "missing")] == ["match", 18, 2, 0]


def test_edits_are_compared(tiny):
    assert (tiny["edits"]["verdict"], tiny["edits"]["tokens"]) == ("match", 44)
    assert tiny["edits"]["settings"][0]["setting"] == "T=1 freq=0.5 logit_bias min_tokens=3"
    assert "leave out the stated edits" in tiny["bias left out"]["reason"]
    assert tiny["edits left out"]["verdict"] == tiny["few allowed"]["verdict"] == "mismatch"


def test_a_sampled_token_that_the_edits_mask_is_a_mismatch(tiny):
    report = json.loads(json.dumps(tiny["banned"], allow_nan=False))
    assert (report["verdict"], report["worst"]["index"], report["max_abs_error"]) == ("mismatch", 1, 9999)


def test_tokens_outside_the_kept_set_are_counted(tiny):
    assert tiny["outside"]["verdict"] == "mismatch" and 0 < tiny["outside"]["outside"] <= 20


@pytest.mark.parametrize("name", ["top_p", "min_p"])
def test_a_neighbouring_set_matches_only_at_the_edge(tiny, name):
    assert (tiny[f"near {name}"]["verdict"], tiny[f"near {name}"]["neighbouring"]) == ("match", 1)
    assert (tiny[f"far from {name}"]["verdict"], tiny[f"far from {name}"]["neighbouring"]) == ("mismatch", 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("foreign id", "line 2: Token id 101 is beyond the model's vocabulary of 101"),
        ("foreign set", "line 1: Token id 101 is beyond the model's vocabulary of 101"),
        ("foreign bias", "line 1: logit_bias is ((101, 1.0),)"),
        ("too long", "line 1: Its 70 tokens exceed the model's context of 64"),
        ("no model", "Cannot load the model"),
        ("no head", "such as lm_head.weight"),
        ("broken", "line 1: The model gives a token a logprob that is not finite"),
    ],
)
def test_refusals(tiny, name, message):
    assert message in tiny[name]


def shard_a_model_with_an_offset_per_column(group):
    from nemo_logprobs.parity.scoring.model import ShardedModel

    model = tiny_model()
    model.lm_head.register_forward_hook(lambda head, _, logits: logits + torch.arange(len(head.weight)))
    with pytest.raises(ValueError, match="LlamaForCausalLM is not supported"):
        ShardedModel(model, torch.device("cpu"), group)


@pytest.mark.sizes(2)
def test_a_head_that_cannot_be_sharded_is_refused_by_name(pool, size):
    pool.run(size, shard_a_model_with_an_offset_per_column)
