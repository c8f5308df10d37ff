"""`nemo-logprobs parity` against real vLLM recordings, and against tiny models with awkward heads."""

import json
import math
from pathlib import Path

import pytest
import torch

import nemo_logprobs
from nemo_logprobs import Sampling, launch, reference
from nemo_logprobs.cli import main
from nemo_logprobs.parity import score
from nemo_logprobs.parity.plan import make_plan
from nemo_logprobs.parity.report import summarise

V0 = Path(nemo_logprobs.__file__).parent / "data" / "v0_float32.jsonl"
DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module", autouse=True)
def outside_torchrun():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RANK", raising=False)
        yield


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def reports(device, paths, max_logits):
    """Each file's report or refusal, from one set of ranks."""
    score.CHUNK_LOGITS = max_logits
    results = {}
    for name, path in paths.items():
        try:
            plan = make_plan(path, {})
            results[name] = summarise(plan, *score.score(device, plan))
        except ValueError as error:
            results[name] = str(error)
    return results


def test_the_demo(tmp_path, capfd):
    assert main(["parity", str(V0), "--tp", "2", "--json", str(tmp_path / "report.json")]) == 0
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
    assert not report["not_compared"]
    assert report["tokens"] == sum(len(row["token_ids"]) for row in records(V0))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    v1, raw, half = (
        records(DATA / f"{name}.jsonl") for name in ("v1_float32", "v1_raw_float32", "v0_bfloat16")
    )
    with_min_p = [row for row in v1 if row["setting"] == "t08_k40_p09_minp002"]
    files = {
        "v1": v1,
        "raw": raw,
        "raw called processed": [raw[1] | {"logprobs_mode": "processed_logprobs"}],
        "v1 called v0": [row | {"engine_kind": "v0"} for row in with_min_p],
        "bfloat16": half[1:3],
        "bfloat16 shifted": [half[0] | {"logprobs": [0.0, *half[0]["logprobs"][:-1]]}],
    }
    paths = {name: write(folder / name, rows) for name, rows in files.items()}
    return launch.run(reports, paths, score.CHUNK_LOGITS, ranks=2)


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("v1", "match"),
        ("raw", "match"),
        ("raw called processed", "mismatch"),
        ("v1 called v0", "mismatch"),
        ("bfloat16", "inconclusive"),
        ("bfloat16 shifted", "mismatch"),
    ],
)
def test_recordings(recorded, name, verdict):
    assert recorded[name]["verdict"] == verdict and not recorded[name]["not_compared"]


SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "untied": ("llama", {"tie_word_embeddings": False}),
    "an empty shard": ("llama", {"vocab_size": 4}),
    "soft cap": ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}),
    "scale": ("granite", {"logits_scaling": 3.0}),
    "bias": ("phi", {}),
}
PARAMS = {"temperature": 0.75, "top_k": 20, "top_p": 0.875}


def tiny_model(kind, options):
    import transformers

    options = {**SMALL, "vocab_size": 101, "num_key_value_heads": 2, "max_position_embeddings": 64, **options}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.5)
    return model


def draw(model, folder, length, params=PARAMS, prompt=(1, 3)):
    """A rollout from the unsharded model and the reference, a token at a time."""
    ids, logprobs, sampling = list(prompt), [], Sampling(**params)
    for _ in range(length):
        logits = model(torch.tensor([ids])).logits[:, -1]
        (row,) = reference.log_softmax(logits, sampling, reference.kept_mask(logits, sampling))
        ids.append(int(row.exp().multinomial(1)))
        logprobs.append(row[ids[-1]].item())
    origin = {"model": str(folder), "dtype": "float32", "logprobs_mode": "processed_logprobs"}
    tokens = {"prompt_token_ids": prompt, "token_ids": ids[len(prompt) :], "logprobs": logprobs}
    return origin | tokens | {"sampling_params": params}


EDITS = {"frequency_penalty": 0.5, "logit_bias": {"100": 3.0}, "min_tokens": 3}


def with_edits(model, folder):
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
    return draw(model, folder, 0) | row | {"sampling_params": EDITS, "eos_token_id": 50}


def at_the_edge(model, folder, name, offset):
    """The likeliest token, under a filter that is `offset` from keeping two tokens, scored as if it did."""
    probs, order = model(torch.tensor([[1, 3]])).logits[0, -1].double().softmax(0).sort(descending=True)
    first, second = probs[:2].tolist()
    value = first - offset if name == "top_p" else second / first * (1 + offset)
    row = {"token_ids": [int(order[0])], "logprobs": [math.log(first / (first + second))]}
    return draw(model, folder, 0) | row | {"sampling_params": {name: value}}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root, files = tmp_path_factory.mktemp("tiny"), {}
    for name, recipe in TINY.items():
        model, folder = tiny_model(*recipe), root / name
        model.save_pretrained(folder)
        files[name] = [draw(model, folder, 20), draw(model, folder, 9, {"min_p": 0.25}, prompt=(2,))]

    model, folder = tiny_model(*TINY["untied"]), root / "untied"
    model.model.save_pretrained(root / "headless")
    good = files["untied"][0]
    logprobs, edited = good["logprobs"], with_edits(model, folder)
    files |= {
        "edits": [edited, good, edited],
        "edits left out": [edited | {"sampling_params": {}}],
        "banned": [
            good | {"dtype": None, "sampling_params": PARAMS | {"bad_words": [good["token_ids"][:2]]}}
        ],
        "foreign bias": [good | {"sampling_params": {"logit_bias": {"101": 1}}}],
        "masked": [
            good | {"logprobs": [logprobs[0], None, -50, *logprobs[3:]], "loss_mask": [1, 0, 0] + [1] * 17}
        ],
        "one wrong": [good, good | {"logprobs": [*logprobs[:11], logprobs[11] - 0.01, *logprobs[12:]]}],
        "outside": [good | {"sampling_params": {"top_k": 1}}],
        "near top_p": [at_the_edge(model, folder, "top_p", 5e-6)],
        "far from top_p": [at_the_edge(model, folder, "top_p", 5e-5)],
        "near min_p": [at_the_edge(model, folder, "min_p", 5e-5)],
        "far from min_p": [at_the_edge(model, folder, "min_p", 5e-4)],
        "foreign id": [good, good | {"prompt_token_ids": [101]}],
        "too long": [good | {"prompt_token_ids": [1] * 50}],
        "no model": [good | {"model": str(root / "absent")}],
        "no head": [good | {"model": str(root / "headless")}],
    }
    model.lm_head.weight[0, 0] = math.nan
    model.save_pretrained(root / "broken")
    files["broken"] = [good | {"model": str(root / "broken")}]
    paths = {name: write(root / f"{name}.jsonl", rows) for name, rows in files.items()}
    return launch.run(reports, paths, 101 * 7, ranks=3)  # uneven shards, and chunks that split a rollout


@pytest.mark.parametrize("name", TINY)
def test_heads(tiny, name):
    assert (tiny[name]["verdict"], tiny[name]["tokens"], tiny[name]["tp"]) == ("match", 29, 3)


def test_masked_tokens_are_context_only(tiny):
    assert [tiny["masked"][key] for key in ("verdict", "tokens", "masked", "missing")] == ["match", 18, 2, 0]


def test_edits_are_compared(tiny):
    assert (tiny["edits"]["verdict"], tiny["edits"]["tokens"]) == ("match", 44)
    assert tiny["edits"]["settings"][0]["setting"] == "T=1 freq=0.5 logit_bias min_tokens=3"
    assert tiny["edits left out"]["verdict"] == "mismatch"


def test_a_sampled_token_that_the_edits_mask_is_a_mismatch(tiny):
    report = json.loads(json.dumps(tiny["banned"], allow_nan=False))
    assert (report["verdict"], report["worst"]["index"], report["max_abs_error"]) == ("mismatch", 1, 9999)


def test_one_wrong_logprob_is_found(tiny):
    report, worst = tiny["one wrong"], tiny["one wrong"]["worst"]
    assert (report["verdict"], worst["line"], worst["index"]) == ("mismatch", 2, 11)
    assert worst["computed"] - worst["recorded"] == pytest.approx(0.01, abs=1e-5)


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
        ("foreign bias", "line 1: logit_bias is ((101, 1.0),)"),
        ("too long", "line 1: Its 70 tokens exceed the model's context of 64"),
        ("no model", "Cannot load the model"),
        ("no head", "such as lm_head.weight"),
        ("broken", "line 1: The model gives a token a logprob that is not finite"),
    ],
)
def test_refusals(tiny, name, message):
    assert message in tiny[name]


def shard_a_model_with_an_offset_per_column(device):
    from nemo_logprobs.parity.model import ShardedModel

    model = tiny_model("llama", {})
    model.lm_head.register_forward_hook(lambda head, _, logits: logits + torch.arange(len(head.weight)))
    ShardedModel(model)


def test_a_head_that_cannot_be_sharded_is_refused_by_name():
    with pytest.raises(ValueError, match="LlamaForCausalLM is not supported"):
        launch.run(shard_a_model_with_an_offset_per_column, ranks=1)
