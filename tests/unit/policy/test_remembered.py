"""A config is parsed once, and again whenever anything that it depends on changes."""

import json
import os
import types
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf
from workers import Worker

from nemo_logprobs import Sampling, token_logprobs
from nemo_logprobs.policy import distribution

pytestmark = pytest.mark.filterwarnings("ignore:.*raw_logprobs")


def filters(worker):
    """Twice, so that the second comes from what the first kept."""
    first = worker._get_top_k_top_p_params()
    assert worker._get_top_k_top_p_params() == first
    return first


def rewrite(path, text):
    """Within one tick of the file system's clock."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("form", ["dict", "object", "path"])
def test_an_unchanged_config_is_not_parsed_again(form, tmp_path):
    (path := tmp_path / "run.yaml").write_text("top_k: 7")
    loaded = json.loads('{"top_k": 7, "temperature": 0.5}')
    generation = {"dict": loaded, "object": types.SimpleNamespace(**loaded), "path": path}[form]
    worker = Worker(generation, engine_kind="v0", dtype=torch.bfloat16)
    assert worker._get_top_k_top_p_params() == (7, None)
    with mock.patch.object(distribution, "resolve", side_effect=AssertionError("parsed again")):
        assert filters(worker) == (7, None)


@pytest.mark.parametrize("form", [dict, OmegaConf.create], ids=["dict", "omegaconf"])
def test_changes_in_place(form, monkeypatch):
    monkeypatch.delenv("NRL_VLLM_USE_V1", raising=False)
    worker = Worker(generation := form({"top_k": 1, "vllm_cfg": {}}))
    assert filters(worker) == (None, None)
    monkeypatch.setenv("NRL_VLLM_USE_V1", "0")
    assert filters(worker) == (1, None)
    worker.sampling_overrides["engine_kind"] = "v1"
    assert filters(worker) == (None, None)
    generation["vllm_cfg"]["logprobs_mode"] = "processed_logprobs"
    assert filters(worker) == (1, None)
    generation["top_k"] = True  # which equals 1
    for _ in range(2):
        with pytest.raises(ValueError, match="top_k is True"):
            filters(worker)


def test_changes_to_an_object():
    worker = Worker(types.SimpleNamespace(sampling_params=types.SimpleNamespace(top_k=3)), engine_kind="v0")
    assert filters(worker) == (3, None)
    worker.cfg["generation"].sampling_params.top_k = 4
    assert filters(worker) == (4, None)


def test_a_section_that_appears_in_the_wrong_place():
    worker = Worker(None)
    assert filters(worker) == (None, None)
    worker.cfg["policy"] = {"generation": {"top_k": 3}}
    with pytest.raises(ValueError, match="only cfg"):
        filters(worker)


def test_changes_to_files(tmp_path, monkeypatch):
    child, parent, late = (tmp_path / f"{name}.yaml" for name in ("child", "parent", "late"))
    child.write_text("defaults: [parent, optional .: late]\ntop_p: ${oc.env:TOP_P,0.5}")
    parent.write_text("top_k: 3")
    monkeypatch.delenv("TOP_P", raising=False)
    worker = Worker(str(child), engine_kind="v0")
    assert filters(worker) == (3, 0.5)
    rewrite(parent, "top_k: 4")
    assert filters(worker) == (4, 0.5)
    monkeypatch.setenv("TOP_P", "0.25")
    assert filters(worker) == (4, 0.25)
    late.write_text("top_k: 5")
    assert filters(worker) == (5, 0.25)
    child.unlink()
    with pytest.raises(ValueError, match="cannot be read"):
        filters(worker)


def test_changes_to_the_checkpoints_defaults(tmp_path):
    worker, path = (
        Worker({"top_p": 0.5}, engine_kind="v0", model=tmp_path),
        tmp_path / "generation_config.json",
    )
    assert filters(worker) == (None, 0.5)
    path.write_text(json.dumps({"top_k": 3}))
    assert filters(worker) == (3, 0.5)
    rewrite(path, json.dumps({"top_k": 4}))
    assert filters(worker) == (4, 0.5)


@pytest.mark.parametrize("equal", [True, 1.0])
def test_a_bad_setting_is_not_taken_for_an_equal_good_one(equal):
    logits, targets = torch.zeros(1, 4), torch.tensor([0])
    token_logprobs(logits, targets, Sampling(top_k=1))
    with pytest.raises(ValueError, match=f"top_k is {equal}"):
        token_logprobs(logits, targets, Sampling(top_k=equal))


def test_a_worker_with_no_generation_config_compiles_to_one_graph():
    def score(logits, ids):
        options = {"token_mask": ids > 0, "cu_seqlens": torch.tensor([0, 2, 5]), "check": False}
        return worker.compute_logprobs(logits, ids, **options).logprobs

    worker, arguments = Worker(None), (torch.randn(1, 5, 9), torch.tensor([[1, 2, 0], [3, 4, 5]]))
    torch.compiler.reset()
    assert torch.equal(
        torch.compile(score, fullgraph=True, backend="aot_eager")(*arguments), score(*arguments)
    )
