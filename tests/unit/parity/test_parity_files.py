"""The checker on trainers' own dumps, on several files, and on a folder of steps.

The files in tests/data/dumps hold three made-up conversations, as the trainers' own functions wrote them:
NeMo RL's at 7ea279a and slime's at 624b824. The first has a tool's turn, and the third is masked.
"""

import gzip
import json
import os
import pickle
import re
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch
from tiny_models import PARAMS, changed, draw, rescored, tiny_model, write

from nemo_logprobs.cli import main
from nemo_logprobs.parity import check_parity
from nemo_logprobs.parity.inputs import files
from nemo_logprobs.parity.inputs.read import plan_files
from nemo_logprobs.rollouts.dumps import open_file, torch_file

DUMPS = Path(__file__).parents[2] / "data" / "dumps"
NEMO, ROLLOUT, TRAIN = (
    DUMPS / n for n in ("train_data_step1.jsonl", "slime_rollout_0.pt", "slime_train_0.pt")
)
SETTINGS = {"temperature": 0.7, "top_p": 0.9}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def nemo_rl(one):
    """A rollout as a line of NeMo RL's, padded with the EOS."""
    start, ids = len(one["prompt_token_ids"]), one["prompt_token_ids"] + one["token_ids"]
    lists = {"token_loss_mask": [1] * (len(ids) - start), "generation_logprobs": one["logprobs"]}
    lists["prev_logprobs"] = one.get("trainer_logprobs", [0.0] * (len(ids) - start))
    line = {name: [[0] * start + values + [0] * 3] for name, values in lists.items()}
    return line | {"token_ids": [ids + [2] * 3], "input_lengths": [len(ids)], "sample_loss_mask": [1.0]}


@pytest.mark.parametrize("path", [NEMO, ROLLOUT, TRAIN], ids=lambda path: path.stem)
def test_each_logprob_is_read_at_its_own_token(path):
    (_, first), (_, second), (number, third) = open_file(str(path)).rollouts
    assert (first.prompt_token_ids, first.token_ids) == ([1, 5, 6], [7, 8, 20, 21, 2])
    assert (first.loss_mask, first.logprobs) == ([1, 1, 0, 0, 1], [-0.5, -0.25, 0, 0, -1.5])
    assert (second.token_ids, second.loss_mask) == ([10, 2, 22], [1, 1, 0])
    assert (number, third.loss_mask) == (3, [0, 0])
    trainer = None if path == ROLLOUT else [-2 - 1 / 1024, -0.125 - 1 / 1024]
    assert (second.trainer_logprobs and second.trainer_logprobs[:2]) == trainer
    assert first.sampling_mask == (None if path == NEMO else [[7, 9], [8, 3, 4], [], [], [2, 11]])


def test_masked_samples_are_counted_and_their_errors_are_not_hidden():
    report = check_parity(NEMO, sampling_params=SETTINGS).to_dict()
    assert (report["tokens"], report["masked"], report["max_abs_error"]) == (5, 5, 1 / 1024)
    assert "sample_loss_mask of 0: 1." in report["notes"][0]
    assert "seq_logprob_error_threshold masks them: 1." in report["notes"][1]


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode(),
        lambda text: gzip.compress(text.replace('"token_ids"', '"Token_IDs"').encode()),
        lambda text: re.sub(r"(?<=[\[ ])(-?[\d.]+)(?=[,\]])", r'"\1"', text).encode(),
        lambda text: text.replace("[[", "[").replace("]]", "]").encode(),
    ],
    ids=["bom and blank lines", "gzip and case", "numbers as strings", "no outer lists"],
)
def test_a_dump_that_was_saved_again_reads_the_same(tmp_path, respell):
    (path := tmp_path / "step.jsonl").write_bytes(respell(NEMO.read_text()))
    found, expected = ([one for _, one in open_file(str(file)).rollouts] for file in (path, NEMO))
    assert found == expected and path.read_bytes() != NEMO.read_bytes()


def test_nemo_rl_with_its_config_and_with_flags(model, tmp_path, capsys):
    rollouts = rescored(model, draw(model, 12, count=3), {"temperature": 0.75}, "trainer_logprobs")
    path = write(tmp_path / "train_data_step1.jsonl", map(nemo_rl, rollouts))
    generation = PARAMS | {"vllm_cfg": {"logprobs_mode": "processed_logprobs"}}
    config = {"policy": {"precision": "float32", "generation": generation}}
    found = check_parity(path, model=model, dtype="float32", config=config).diagnosis
    assert (found["sampler"]["cause"], found["trainer"]["cause"]) == ("none", "unfiltered")
    assert "policy.generation.top_p" in found["trainer"]["remedy"]

    generation["temperature"] = 1.0  # the flags win
    again = check_parity(
        path, model=model, dtype="float32", config=config, sampling_params={"temperature": 0.75}
    )
    assert again.diagnosis["sampler"]["cause"] == "none"
    flags = ["--temperature", "0.75", "--top-k", "20", "--top-p", "0.875", "--dtype", "float32"]
    assert main(["parity", path, *flags]) == 1
    assert "T=0.75 k=20 p=0.875" in capsys.readouterr().out


def test_the_zeros_of_a_skipped_forward_pass_are_not_a_trainers_logprobs(model, tmp_path):
    path = write(tmp_path / "step1.jsonl", map(nemo_rl, draw(model, 6, count=2)))
    report = check_parity(path, model=model, dtype="float32", sampling_params=PARAMS).to_dict()
    assert (report["verdict"], report["trainer"]) == ("match", None)
    assert "force_on_policy_ratio" in report["notes"][0]
    with pytest.raises(ValueError, match=r"not the trainer's, .* force_on_policy_ratio .* Pass --model"):
        check_parity(path, sampling_params=PARAMS)


@pytest.mark.parametrize("columns", [False, True], ids=["samples", "a rank's columns"])
def test_slimes_kept_sets_are_replayed(model, tmp_path, columns):
    ids, logprobs, kept = [1, 3], [], []
    for _ in range(12):
        probs, order = (
            (model(torch.tensor([ids])).logits[0, -1].double() / 0.7).softmax(0).sort(descending=True)
        )
        size = int((probs.cumsum(0) - probs < 0.9).sum())
        rank = int(probs[:size].multinomial(1))
        ids.append(int(order[rank]))
        logprobs.append((probs[rank] / probs[:size].sum()).log().item())
        kept.append(order[:size])
    sample = {
        "tokens": torch.tensor(ids),
        "response_lengths": 12,
        "loss_masks": torch.ones(12, dtype=torch.int32),
    }
    sample |= dict.fromkeys(("rollout_log_probs", "log_probs"), torch.tensor(logprobs))
    sample["rollout_top_p_token_ids"] = torch.cat(kept)
    sample["rollout_top_p_token_offsets"] = torch.tensor([0, *map(len, kept)]).cumsum(0)
    dump = {"rollout_data": {key: [x] for key, x in sample.items()}} if columns else {"samples": [sample]}
    torch.save(dump, tmp_path / "0.pt")
    config = {"rollout_temperature": 0.7, "rollout_top_p": 0.9}
    settings = {"config": config} if columns else {"sampling_params": SETTINGS}
    report = check_parity(tmp_path / "0.pt", model=model, dtype="float32", **settings).to_dict()
    assert (report["verdict"], report["warnings"], report["engines"]) == ("match", [], ["slime's SGLang"])
    assert (report["kept_sets"]["tokens"], report["trainer"]["tokens"]) == (12, 12)
    assert report["worst"]["where"] == "sample 1"


class Trap:
    def __init__(self, function, path):
        self.call = function, (str(path),)

    def __reduce__(self):
        return self.call


def test_no_file_runs_code(tmp_path):
    made, dump = tmp_path / "made", torch_file.load(str(TRAIN))
    dump["samples"][0]["metadata"] = Trap(exec, f"open({str(made)!r}, 'w')")
    torch.save(dump, path := tmp_path / "0.pt")
    allowed = torch.serialization.get_safe_globals()
    assert check_parity(path, sampling_params=SETTINGS).to_dict()["tokens"] == 5
    assert torch.serialization.get_safe_globals() == allowed

    torch.save({"samples": [Trap(os.mkdir, made)]}, path)
    with pytest.raises(ValueError, match=r"cannot be read as a torch\.save file of plain data.*mkdir"):
        check_parity(path, sampling_params=SETTINGS)
    path.write_bytes(pickle.dumps(Trap(os.mkdir, made)))
    with pytest.raises(ValueError, match=r"is a pickle(.|\n)*DataProto\.load_from_disk\('.*0\.pt'\)"):
        check_parity(path, sampling_params=SETTINGS)
    assert not made.exists()


LINE = json.loads(NEMO.read_text().splitlines()[0])
SAMPLE = {
    "tokens": [1, 2, 3],
    "response_length": 2,
    "rollout_log_probs": [-1.0, -2.0],
    "log_probs": [-1.0, -2.0],
}
KEPT = {"rollout_top_p_token_ids": [2, 3], "rollout_top_p_token_offsets": [0, 1, 2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            [{"content": [["a"]], "rewards": [1], "idx": 0}],
            "no token_ids or .* holds content, rewards and idx",
        ),
        ([LINE | {"generation_logprobs": None}], "line 1: There is no generation_logprobs. .* prev_logprobs"),
        ([LINE, LINE | {"prev_logprobs": [[0.0] * 7]}], "line 2: prev_logprobs has 7 entries for 8 tokens"),
        ([LINE | {"input_lengths": [4]}], "padding after input_lengths"),
        ([LINE | {"input_lengths": [9]}], "input_lengths is 9. It must be a whole number from 0 to 8"),
        ([LINE | {"sample_loss_mask": ["x"]}], "sample_loss_mask is 'x'"),
        ([LINE | {"sample_loss_mask": [0]}], "nothing compared.* 5 masked.* sample_loss_mask of 0: 1"),
        ([{"input": "a", "output": "b", "score": 1}], "no prompt_token_ids.* holds input, output and score"),
        ({"weight": torch.ones(2)}, "holds weight, and has no list of samples"),
        (
            {"samples": [SAMPLE, SAMPLE | {"rollout_log_probs": None}]},
            "sample 2: There is no rollout_log_probs",
        ),
        ({"samples": [SAMPLE | {"response_length": 3}]}, "response_length is 3"),
        ({"samples": [SAMPLE | {"log_probs": torch.ones(1)}]}, "log_probs has 1 entries for 2 tokens"),
        ({"samples": [SAMPLE | {"tokens": torch.ones(1).expand(2**40)}]}, "tokens is a tensor of shape"),
        (
            {"samples": [SAMPLE | {"tokens": torch.arange(3).numpy()}]},
            "tokens holds an object that is not loaded",
        ),
        (
            {"samples": [SAMPLE | KEPT | {"rollout_top_p_token_offsets": [0, 2]}]},
            "3 numbers that rise from 0 to 2",
        ),
        ({"samples": [SAMPLE | {"loss_mask": [[1, 1]]}]}, "loss_mask holds a list"),
        ({"samples": [[1]]}, "sample 1: It is a list"),
        (TRAIN.read_bytes()[:2000], "If it is cut off, copy it again"),
        (b"PAR1\0", "parquet table"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_dump_of_another_shape_says_what_is_wrong(tmp_path, content, message):
    savers = {list: write, dict: lambda path, dump: torch.save(dump, path), bytes: Path.write_bytes}
    savers[type(content)](path := tmp_path / "dump", content)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}.*{message}"):
        check_parity(path, sampling_params=SETTINGS)


@pytest.mark.parametrize(
    ("rollouts", "params", "message"),
    [
        (NEMO, None, "dump of NeMo RL's, which does not hold the sampling settings"),
        (TRAIN, {"top_p": 0.9}, "--config, or its --temperature"),
        (TRAIN, {"temperature": 1}, "has kept sets.* Pass its --top-p"),
        (ROLLOUT, SETTINGS, "has the sampler's logprobs, but not the trainer's"),
        (NEMO, {"temperature": -1}, "temperature is -1"),
        ([NEMO, DUMPS], SETTINGS, "is given twice"),
        ([NEMO, {}], SETTINGS, "both paths and a dict"),
        (DUMPS.parents[1] / "unit", SETTINGS, "has no training step's .* It holds .*/"),
    ],
)
def test_nothing_is_guessed(rollouts, params, message):
    with pytest.raises(ValueError, match=message):
        check_parity(rollouts, sampling_params=params)


def test_a_config_without_a_temperature_is_not_enough():
    with pytest.raises(ValueError, match="nor the config states a temperature"):
        check_parity(NEMO, config={"top_p": 0.9})


def test_limits(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "0.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("0/data.pkl", bytes(10**6))
    with pytest.raises(ValueError, match="compressed archive"):
        check_parity(tmp_path, sampling_params=SETTINGS)
    monkeypatch.setattr(torch_file, "MAX_PICKLE_BYTES", 100)
    with pytest.raises(ValueError, match="over 100 bytes besides its tensors"):
        check_parity(TRAIN, sampling_params=SETTINGS)
    monkeypatch.setattr(files, "MAX_FILES", 1)
    with pytest.raises(ValueError, match="at most 1 at once"):
        check_parity([NEMO, TRAIN], sampling_params=SETTINGS)


def noisy_steps(folder, sizes, bias=0.0):
    """A file of NeMo RL's for each size of the trainer's error, from step 1."""
    generator = torch.Generator().manual_seed(0)
    for step, size in enumerate(sizes, 1):
        sampler = -1 - torch.rand(4, 50, generator=generator)
        trainer = sampler + size * torch.randn(4, 50, generator=generator) + bias * (step > 2)
        ids = torch.randint(100, (4, 50), generator=generator)
        keys = ("token_ids", "logprobs", "trainer_logprobs")
        rows = zip(ids.tolist(), sampler.tolist(), trainer.tolist(), strict=True)
        rollouts = [{"prompt_token_ids": [1], **dict(zip(keys, row, strict=True))} for row in rows]
        write(folder / f"train_data_step{step}.jsonl", map(nemo_rl, rollouts))


def test_the_first_bad_step_stands_out(tmp_path):
    noisy_steps(tmp_path, [0.02] * 10 + [0.5, 0.02, 0.5] + [0.02] * 11)
    write(tmp_path / "val_data_step5.jsonl", [{"content": ["a"], "idx": 0}])
    report = check_parity(tmp_path, sampling_params={"temperature": 1})
    data, text, page = report.to_dict(), str(report), report.to_html()
    assert [row["step"] for row in data["steps"]] == list(range(1, 25))
    assert [row["step"] for row in data["steps"] if row["bad"]] == [11, 13]
    assert data["first_bad_step"]["mean_abs_error"] == pytest.approx(0.4, rel=0.15)
    assert data["verdict"] == "mismatch" and any("val_data_step5" in note for note in data["notes"])
    assert re.fullmatch(r"train_data_step1[13]\.jsonl, line [1-4]", data["worst"]["where"])
    assert "First bad step: 11 (train_data_step11.jsonl)" in text and len(text.splitlines()) < 40
    assert re.search(r"step10\.jsonl.*\d\n.*step11\.jsonl.*<- first bad\n", text)
    assert "First bad step:" in page and '<path class="first"' in page

    shuffled = sorted(tmp_path.glob("train*"))  # as a shell's * gives them
    assert check_parity(shuffled, sampling_params={"temperature": 1}).to_dict()["steps"] == data["steps"]


@pytest.mark.parametrize(
    ("sizes", "bias", "expected"),
    [
        ([0.02, 0.025, 0.03, 0.02], 0, [None] * 4),
        ([0.01, 0.01, 0.01, 0.04], 0, [None, None, None, "rose"]),
        ([0.5, 0.5, 2], 0, ["large", "large", "rose"]),
        ([0.04] * 4, -0.05, [None, None, "biased", "biased"]),
    ],
)
def test_what_makes_a_step_bad(tmp_path, sizes, bias, expected):
    noisy_steps(tmp_path, sizes, bias)
    report = check_parity(tmp_path, sampling_params={"temperature": 1}).to_dict()
    assert [row["bad"] for row in report["steps"]] == expected
    assert (report["verdict"] == "match") == (not any(expected))


def test_with_a_model_the_steps_show_when_the_sampler_left_it(model, tmp_path):
    clean = draw(model, 20, count=2)
    write(tmp_path / "9.jsonl", clean)
    (tmp_path / "10.jsonl").touch()
    write(tmp_path / "11.jsonl", rescored(model, clean, PARAMS | {"temperature": 1}))
    report = check_parity(tmp_path, model=model)
    steps = report.to_dict()["steps"]
    assert [(row["step"], row["tokens"], row["bad"]) for row in steps] == [
        (9, 40, None),
        (10, 0, None),
        (11, 40, "rose"),
    ]
    assert "several steps" in report.to_dict()["notes"][0] and "Error by step" in report.to_html()

    write(tmp_path / "11.jsonl", [clean[0], clean[1] | {"prompt_token_ids": [500]}])
    with pytest.raises(ValueError, match=r"11\.jsonl, line 2: Token id 500"):
        check_parity(tmp_path, model=model)
    write(tmp_path / "11.jsonl", changed(clean, dtype="float16"))
    with pytest.raises(ValueError, match=r"11\.jsonl, line 1: dtype is 'float16', but on 9\.jsonl, line 1"):
        check_parity(tmp_path, model=model)


@pytest.mark.parametrize(
    ("path", "step"),
    [
        ("exp_001/train_data_step12.jsonl.gz", 12),
        ("rollout_data/7.pt", 7),
        ("train_7_3.pt", 7),
        ("qwen3-8b-Step_4.jsonl", 4),
        ("global_step_5/rollouts.jsonl", 5),
        ("qwen3-8b.jsonl", None),
        ("v1_raw.jsonl", None),
    ],
)
def test_the_step_in_a_name(path, step):
    assert files.step_of(path) == step


def test_memory_is_flat_at_ten_times_the_dumps(tmp_path):
    def peak(scale):
        (folder := tmp_path / str(scale)).mkdir()
        one = {"prompt_token_ids": [1], "token_ids": [1000] * 400, "logprobs": [-1.5] * 400}
        write(folder / "0.jsonl", [nemo_rl(one | {"trainer_logprobs": one["logprobs"]})] * 2 * scale)
        sample = {"tokens": [1000] * 401, "response_length": 400, "rollout_log_probs": [-1.5] * 400}
        for step in range(scale):
            torch.save({"samples": [sample] * 2}, folder / f"{step}.pt")
        tracemalloc.start()
        try:
            plan_files(*files.open_inputs(folder)[:2], tmp_path / "plan", {}, params=SETTINGS)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    check_parity(TRAIN, sampling_params=SETTINGS)  # the first call fills caches
    assert peak(10) < 1.2 * peak(1)
