"""The checker's public names, its page and its summary, and the snippets in its docs."""

import html.parser
import inspect
import re
import shlex
from pathlib import Path

import pytest
from tiny_models import PARAMS, changed, draw, rescored, tiny_model, write

from nemo_logprobs import parity
from nemo_logprobs.cli import main
from nemo_logprobs.parity import ParityReport, assert_parity, check_parity

DOCS = Path(__file__).parents[2] / "docs"
MARKUP = '</code><script>alert(1)</script><img src="x">\x1b[2J\u202e'


def test_public_names():
    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))

    assert parity.__all__ == ["ParityReport", "assert_parity", "check_parity"]
    assert signature(check_parity) == (
        "(rollouts, *, model=None, dtype=None, engine_kind=None, engine_version=None, logprobs_mode=None, "
        "config=None, use_model=True, tp=None, device=None, progress=False)"
    )
    assert signature(assert_parity) == "(rollouts, *, allow_inconclusive=False, **options)"
    assert {name for name in dir(ParityReport) if name[0] != "_"} == {
        "verdict",
        "diagnosis",
        "to_dict",
        "to_html",
    }


@pytest.fixture(scope="module")
def model():
    return tiny_model(max_position_embeddings=256)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    """A checkpoint each of whose tokens is markup."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"{MARKUP}{i}": i for i in range(101)}, unk_token=f"{MARKUP}0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return folder


def test_assert_parity(model):
    (one,) = draw(model, 10)
    assert assert_parity([one], model=model).verdict == "match"
    with pytest.raises(AssertionError, match=r"MISMATCH(.|\n)*Remedy"):
        assert_parity(rescored(model, [one], {}), model=model, allow_inconclusive=True)
    gap = one | {"logprobs": [None, *one["logprobs"][1:]]}
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_parity([gap], model=model)
    assert assert_parity([gap], model=model, allow_inconclusive=True).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("rollouts", "options", "message"),
    [
        ([{"token_ids": [1]}], {}, "rollouts, line 1: There is no prompt_token_ids"),
        ({"token_ids": [1]}, {}, "Pass a path, or a list"),
        ([], {"tp": 2}, "A loaded model runs where it is"),
        ([], {"device": "tpu"}, "It must be 'cpu' or 'cuda'"),
    ],
)
def test_bad_arguments(model, rollouts, options, message):
    with pytest.raises(ValueError, match=message):
        check_parity(rollouts, model=model, **options)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        assert all(name != "src" and (name != "href" or value.startswith("data:")) for name, value in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("use_model", [True, False])
def test_text_stays_text_and_the_page_needs_nothing(model, folder, tmp_path, use_model):
    rollouts = rescored(model, draw(model, 20, count=3), {"temperature": 0.75}, "trainer_logprobs")
    rollouts = changed([*rollouts, rollouts[0] | {"sampling_params": {MARKUP: 1}}], model=str(folder))
    report = check_parity(write(tmp_path / "<script>.jsonl", rollouts), use_model=use_model)
    page, summary = Page(report.to_html()), str(report)
    assert page.tags.count("svg") == 3 and not {"script", "img"} & set(page.tags)
    assert page.text.count("<script>alert(1)") >= (8 if use_model else 1) and "\x1b" not in page.text
    assert (
        report.to_dict()["reason"] in page.text
        and "nan" not in report.to_html().partition("<main>")[2].split("<section")[0]
    )
    assert all(line.isprintable() and len(line) <= 110 + len(str(folder)) for line in summary.split("\n"))
    assert summary.startswith("MISMATCH") and r"\x1b[2j\u202e" in summary.lower()


def test_many_settings_fit_one_screen(model):
    rollouts = [one for i in range(40) for one in draw(model, 2, {"top_k": 2 + i})]
    report = check_parity(rollouts, model=model)
    assert len(str(report).splitlines()) <= 24 and report.to_dict()["tokens"] == 80


def test_the_docs_name_every_key_of_the_report(model):
    (one,) = rescored(model, draw(model, 5), PARAMS, "trainer_logprobs")
    report = check_parity([one | {"sampling_mask": [list(range(101))] * 5}], model=model).to_dict()
    documented = set(re.findall(r"`(\w+)`", (DOCS / "parity-report.md").read_text()))
    parts = [report, report["diagnosis"]["sampler"], report["trainer"], report["kept_sets"], report["worst"]]
    keys = {
        re.sub("^(unfiltered|trainer|recomputed)_(?=m.*error)", "", key) for part in parts for key in part
    }
    assert keys - documented == set()


def test_the_snippets_run(model, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rollouts = changed(rescored(model, draw(model, 10), PARAMS, "trainer_logprobs"), model=str(folder))
    write(tmp_path / "rollouts.jsonl", rollouts)
    generation = "{temperature: 0.7, top_p: 0.9, vllm_cfg: {logprobs_mode: processed_logprobs}}"
    Path("grpo.yaml").write_text(f"policy:\n  model_name: {folder}\n  generation: {generation}\n")
    page = (DOCS / "parity.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder))

    commands = re.findall(r"^nemo-logprobs (parity[^#\n]*)", page, re.MULTILINE)
    assert len(commands) == 4
    for command in commands:  # the distributed tests start ranks
        assert main(shlex.split(command.replace("--tp 2", ""))) == 0
    names = {"model": model}
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, names)
    assert names["report"].verdict == "match" and Path("report.html").exists()
