"""What the checker and `record` load: other checkpoints, vision-language models, and remote code."""

import json
import weakref

import pytest
import torch
import transformers
from tiny_models import SMALL, changed, draw, tiny_model, write

from nemo_logprobs.cli import main
from nemo_logprobs.parity import check, check_parity
from nemo_logprobs.parity.scoring.model import ShardedModel
from nemo_logprobs.rollouts import TransformersEngine, read_rollouts

IMAGE = 100
OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def test_another_checkpoint_is_loaded_and_freed(model, tmp_path):
    (second := tiny_model(std=0.3)).save_pretrained(tmp_path)
    ids = torch.tensor([[1, 5, 7]])
    with ShardedModel(model, torch.device("cpu")).other(str(tmp_path)) as other:
        (logits,) = other.logits(ids, ids > 0, 8)
        weight = weakref.ref(other.head.weight)
    torch.testing.assert_close(logits, second(ids).logits[0])
    assert weight() is None


def test_a_bad_second_checkpoint_is_refused_before_the_scoring(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(check, "_check", lambda *_: pytest.fail("the scoring began"))
    model.save_pretrained(good := tmp_path / "good")
    model.config.save_pretrained(tmp_path / "bare")
    tiny_model(vocab_size=50).save_pretrained(tmp_path / "small")
    path = write(
        tmp_path / "rollouts.jsonl", [one | {"trainer_logprobs": one["logprobs"]} for one in draw(model, 2)]
    )
    for name, message in {
        "absent": "no such folder",
        "bare": "no weights",
        "small": "vocabulary of 50",
    }.items():
        flags = f"--model {good} --also-model {tmp_path / name} --also-model {good}"
        assert main(["parity", path, *flags.split()]) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(ValueError, match="needs a first model"):
        check_parity(path, also_model=good)
    with pytest.raises(ValueError, match="also_model has a LlamaForCausalLM"):
        check_parity(path, model=model, also_model=model)


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])
def test_a_vision_language_models_text(kind, tmp_path):
    text = SMALL | {"vocab_size": 101, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "llava":
        options = {"text_config": text, "vision_config": SMALL | {"image_size": 8, "patch_size": 4}}
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
        options = {"text_config": text | {"rope_parameters": rope}, "vision_config": vision}
    config = transformers.AutoConfig.for_model(kind, image_token_id=IMAGE, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.5)
    model.save_pretrained(tmp_path)

    rollouts = draw(model, 8) + draw(model, 5, prompt=(4, 5, 6))
    with TransformersEngine(tmp_path, tokenizer=tokenizer(tmp_path)) as engine:
        rollouts += engine.generate([[1, 7], [1, 8, 9]], max_tokens=3, ignore_eos=True, top_p=0.9)
    picture = rollouts[0] | {"prompt_token_ids": [1, IMAGE, IMAGE, 3]}
    report = check_parity([picture, *rollouts], model=tmp_path).to_dict()
    assert (report["verdict"], report["tokens"]) == ("match", 19)
    ((reason, *counts),) = (entry.values() for entry in report["not_compared"])
    assert "image" in reason and counts == [1, 8]
    with pytest.raises(ValueError, match=r"Every rollout has an image.*--no-model"):
        check_parity([picture], model=model)


def tokenizer(folder):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(101)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def test_a_checkpoints_code_runs_only_when_asked(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("the user was asked"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model.save_pretrained(folder := tokenizer(tmp_path / "own"))
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(ran := tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    path = write(tmp_path / "rollouts.jsonl", changed(draw(model, 4), model=str(folder)))
    prompts, out = write(tmp_path / "prompts.jsonl", [{"prompt_token_ids": [1, 3]}]), tmp_path / "out.jsonl"
    record = (
        f"record --engine transformers --model {folder} --prompts {prompts} --max-tokens 2 --output {out}"
    )

    for command in (f"parity {path}", record):
        assert main(command.split()) == 2 and "pass --trust-remote-code" in capsys.readouterr().err
    assert main(["parity", path, "--trust-remote-code"]) == 2
    assert "may not choose what code runs" in capsys.readouterr().err and not ran.exists()
    assert main(["parity", path, "--trust-remote-code", "--model", str(folder)]) == 0 and ran.exists()
    assert main([*record.split(), "--trust-remote-code"]) == 0 and len(list(read_rollouts(out))) == 1
