"""Sample from the official vLLM wheels, in process and over HTTP, and hold the results to our logprobs.

`scripts/test.sh --vllm` installs the wheels and runs this. The three engines start together.
"""

import contextlib
import itertools
import json
import socket
import time

import pytest
from in_process import PROMPTS, SCHEMA, exercise
from launch import KEY, OF_KIND, PATIENCE, started

from nemo_logprobs import cli
from nemo_logprobs.rollouts import ServerEngine, TransformersEngine, read_rollouts, write_rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORIGINS = {"v0": ("v0", "0.9.2"), "v1": ("v1", "0.35.0"), "server": ("v1", "0.35.0")}

each_engine = pytest.mark.parametrize("source", ORIGINS)


def record_from_server(server, url, folder):
    deadline = time.monotonic() + PATIENCE
    while True:
        assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
        with contextlib.suppress(ConnectionError):
            engine = ServerEngine(url)
            break
    with engine:
        exercise(engine, folder)
    flags = [f"--url={url}", "--dtype=float32", "--temperature=0.8", "--top-p=0.9", "--max-tokens=12"]
    assert cli.main(["record", *flags, f"--output={folder}/command.jsonl"]) == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each engine's recordings, in a folder with its name."""
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    folder = tmp_path_factory.mktemp("live")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = ["serve", MODEL, "--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--max-model-len=256"]
    serve += ["--block-size=32", "--enforce-eager", "--logprobs-mode=processed_logprobs"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("VLLM_API_KEY", KEY)
        server = stack.enter_context(started("v1", folder / "server", "cpu_v1.py", *serve))
        scripts = [
            stack.enter_context(started(kind, folder / kind, "in_process.py", kind, MODEL, folder / kind))
            for kind in OF_KIND
        ]
        record_from_server(server, f"http://127.0.0.1:{port}", folder / "server")
        assert [script.wait(PATIENCE) for script in scripts] == [0, 0]
    return folder


@pytest.fixture
def read(folder, source):
    return lambda name: list(read_rollouts(folder / source / f"{name}.jsonl"))


@pytest.fixture(scope="module")
def transformers():
    with TransformersEngine(MODEL, device="cpu") as engine:
        yield engine


@each_engine
def test_a_rollout_says_what_produced_it(read, source):
    rollouts = read("command") + read("sampled")
    origins = {(r.engine_kind, r.engine_version, r.logprobs_mode) for r in rollouts}
    assert origins == {(*ORIGINS[source], "processed_logprobs")}
    assert sum(len(rollout.token_ids) for rollout in rollouts) > 200


def test_every_engine_has_parity_on_two_ranks(folder, transformers, tmp_path):
    """One run, since starting the ranks costs more than checking. The bounds hold for every token of each."""
    setting = {"temperature": 1.3, "top_k": 50, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.2}
    rollouts = transformers.generate(PROMPTS, n=5, min_tokens=16, max_tokens=16, seed=0, **setting)
    for source, name in itertools.product(ORIGINS, ["command", "sampled"]):
        rollouts += read_rollouts(folder / source / f"{name}.jsonl")
    write_rollouts(tmp_path / "all.jsonl", rollouts)
    flags = ["--tp=2", "--dtype=float32", f"--json={tmp_path}/report.json"]
    status = cli.main(["parity", f"{tmp_path}/all.jsonl", *flags])
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, report["verdict"], report["outside"]) == (0, "match", 0)
    assert report["tokens"] == sum(len(rollout.token_ids) for rollout in rollouts)
    assert report["max_abs_error"] < 1e-4


@each_engine
def test_kept_sets_come_where_the_engine_has_them(read, source):
    for rollout in read("sampled"):
        assert (rollout.sampling_mask is not None) == (source == "v1")
        for token, kept in zip(rollout.token_ids, rollout.sampling_mask or (), strict=source == "v1"):
            assert token in kept and len(kept) <= rollout.sampling_params["top_k"]


@each_engine
def test_scores_are_the_raw_models(read, transformers):
    for theirs, ours in zip(read("scored"), transformers.score(PROMPTS), strict=True):
        assert (theirs.prompt_token_ids, theirs.token_ids) == (ours.prompt_token_ids, ours.token_ids)
        assert theirs.logprobs == pytest.approx(ours.logprobs, abs=1e-3)
        assert (theirs.ranks[-1], theirs.logprobs_mode) == (ours.ranks[-1], "raw_logprobs")


@each_engine
def test_listed_tokens(read, source):
    (rollout,) = read("listed")
    for token, logprob, listed in zip(rollout.token_ids, rollout.logprobs, rollout.top_logprobs, strict=True):
        assert [entry.logprob is None for entry in listed] == [False] * 3 + [True] * 2  # top_k is 3
        assert (token, logprob) in [entry[:2] for entry in listed]
    assert rollout.prompt_logprobs[0] is None
    assert (rollout.prompt_logprobs[1] is None) == (source == "v0")  # only V0 filters these
    assert rollout.extra["prompt_logprobs_mode"] == (
        "processed_logprobs" if source == "v0" else "raw_logprobs"
    )


@pytest.mark.parametrize("source", ["v1", "server"])
def test_chosen_tokens(read):
    (rollout,) = read("chosen")
    for token, listed in zip(rollout.token_ids, rollout.top_logprobs, strict=True):
        assert {(entry.token_id, entry.rank) for entry in listed} == {(id_, None) for id_ in (token, 28, 30)}


@each_engine
def test_a_stop_string_and_a_schema_pass_through(read):
    (stopped,), (constrained,) = read("stopped"), read("constrained")
    assert (stopped.finish_reason, stopped.sampling_params["stop"], "e" in stopped.text) == (
        "stop",
        ["e"],
        False,
    )
    assert json.loads(constrained.text) in ({"ok": True}, {"ok": False})
    assert constrained.sampling_params["json_schema"] == SCHEMA


@pytest.mark.parametrize("source", ["v0", "server"])
def test_greedy(read, transformers):
    (theirs,) = read("greedy")
    (ours,) = transformers.generate([theirs.prompt_token_ids], do_sample=False, max_tokens=6)
    assert (theirs.token_ids, theirs.logprobs) == (ours.token_ids, pytest.approx(ours.logprobs, abs=1e-4))


@pytest.mark.parametrize("source", OF_KIND)
def test_a_borrowed_llm_outlives_its_borrower(read):
    assert read("borrowed")[0].token_ids == read("afterwards")[0].token_ids


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        *[(source, "too_long", "the context holds 256") for source in ORIGINS],
        *[(source, "too_many", "at most 20") for source in OF_KIND],
        ("server", "too_many", "max allowed: 20"),
        ("v1", "bad_schema", "refuses the request"),
        ("server", "bad_schema", "answered 400"),
        ("v0", "chosen", "does not take token_ids"),
        ("v1", "greedy", "return_sampling_mask=False"),
    ],
)
def test_refusals(folder, source, name, cause):
    assert cause in (folder / source / f"{name}.txt").read_text()
