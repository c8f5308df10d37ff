"""The checker's public names, its page and its summary, and the snippets in its docs."""

import html.parser
import http.server
import json
import re
import shlex
import shutil
import threading
from pathlib import Path

import pytest
from tiny_models import PARAMS, changed, draw, rescored, tiny_model, write

from nemo_logprobs.cli import main
from nemo_logprobs.config import checkpoint
from nemo_logprobs.parity import assert_parity, check_parity

DOCS = Path(__file__).parents[3] / "docs"
MARKUP = '</code><script>alert(1)</script><img src="x">\x1b[2J\u202e'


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
    assert page.tags.count("svg") == 4 + use_model and not {"script", "img"} & set(page.tags)
    assert page.text.count("<script>alert(1)") >= (8 if use_model else 1) and "\x1b" not in page.text
    assert (
        report.to_dict()["reason"] in page.text
        and "nan" not in report.to_html().partition("<main>")[2].split("<section")[0]
    )
    assert all(line.isprintable() and len(line) <= 110 + len(str(folder)) for line in summary.split("\n"))
    assert summary.startswith("MISMATCH") and r"\x1b[2j\u202e" in summary.lower()


def test_the_map_shows_where_the_errors_lie_and_stays_small():
    def report(count, length):
        """The last quarter of the rollouts are off in their second half."""
        one = {
            "prompt_token_ids": [1],
            "token_ids": [5] * length,
            "logprobs": [-1.0] * length,
            "dtype": "fp32",
        }
        off = [-1.0] * (length // 2) + [-1.05] * (length // 2)
        return check_parity(
            [one | {"trainer_logprobs": off if 4 * i >= 3 * count else one["logprobs"]} for i in range(count)]
        )

    small, large = report(4, 6), report(256, 192)
    assert small._pictures["map"]["levels"] == {"direct": [[0] * 6] * 3 + [[0, 0, 0, 3, 3, 3]]}
    assert large._pictures["map"]["levels"]["direct"] == [[0] * 96] * 48 + [[0] * 48 + [3] * 48] * 16
    assert '<path class="h3" d="M571 173H1090V228H571"/>' in small.to_html()


@pytest.mark.parametrize(("confirmed", "word"), [(True, "Confirmed"), (False, "Suggested")])
def test_the_evidence_is_shown_with_its_standing(model, confirmed, word):
    report = check_parity(rescored(model, draw(model, 5), {}), model=model)
    report._data["diagnosis"]["sampler"] |= {"confirmed": confirmed, "basis": "It shows in <line> 1."}
    assert f"{word}: It shows in <line> 1." in str(report)
    assert f"{word}: It shows in &lt;line&gt; 1." in report.to_html()


def test_an_array_on_one_line_reads_like_lines(model, tmp_path):
    rollouts = draw(model, 30) + draw(model, 5, prompt=(4, 5, 6)) + draw(model, 12)
    rollouts[2]["logprobs"][9] -= 1
    (array := tmp_path / "array.json").write_text(json.dumps(rollouts))
    report, expected = check_parity(array, model=model), check_parity(rollouts, model=model).to_dict()
    worst = changed(expected["worst_tokens"], line=1, file=str(array), where=None)
    assert changed(report.to_dict()["worst_tokens"], where=None) == worst
    assert report.to_dict()["mean_error_interval"] == expected["mean_error_interval"]
    assert "line 1 (rollout 3), token_ids[9]" in str(report)


def test_an_unknown_model_is_refused_with_the_line_that_names_it(model, tmp_path):
    rollouts = changed(draw(model, 2), model=str(tmp_path / "absent"))
    with pytest.raises(ValueError, match=r"^rollouts, line 1: Cannot load the model"):
        check_parity(rollouts)
    with pytest.raises(ValueError, match=r"^Cannot load the model"):
        check_parity(rollouts, model=tmp_path / "other")


def test_a_model_made_in_memory_is_not_sought_on_the_hub(model, monkeypatch):
    monkeypatch.setattr(checkpoint, "_download", lambda *names: pytest.fail(f"sought {names}"))
    assert check_parity(rescored(model, draw(model, 5), {}), model=model).verdict == "mismatch"


def test_what_is_left_out_or_overruled_is_said(model):
    (one,) = changed(draw(model, 7), dtype="bfloat16")
    rollouts = [one, one | {"trainer_logprobs": one["logprobs"]}, one | {"logprobs_mode": "raw_logits"}]
    config = {"policy": {"generation": PARAMS | {"top_p": 0.5}}}
    report = check_parity(rollouts, model=model, config=config).to_dict()
    assert report["verdict"] == "match" and report["reason"].endswith("7 tokens were not compared.")
    overruled, trainer, dtype = report["notes"]
    assert "policy.generation.top_p" in overruled and "top_k" not in overruled
    assert "not checked on 7 tokens" in trainer and "runs in float32, not in bfloat16" in dtype


def test_a_server_is_sampled_and_checked(model, folder, tmp_path, monkeypatch):
    class Server(http.server.BaseHTTPRequestHandler):
        """It has a top-k of its own."""

        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            reply = {"data": [{"id": "policy", "root": str(folder)}], "tokens": [1, 3]}
            if self.path == "/v1/completions":
                (one,) = draw(model, 2, {"temperature": body["temperature"], "top_k": 3}, body["prompt"])
                tokens = [f"token_id:{token}" for token in one["token_ids"]]
                logprobs = {"tokens": tokens, "token_logprobs": one["logprobs"]}
                reply = {"choices": [{"index": 0, "finish_reason": "stop", "logprobs": logprobs}]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), Server, bind_and_activate=False) as server:
        server.request_queue_size = 32
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        flags = f"--url http://127.0.0.1:{server.server_port} --temperature 0.7 --dtype float32"
        status = main(["parity", *flags.split(), "--json", str(tmp_path / "report.json")])
        server.shutdown()
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, report["tokens"], report["diagnosis"]["sampler"]["fitted"]) == (1, 32, {"top_k": 3})


def test_many_settings_fit_one_screen(model):
    rollouts = [one for i in range(40) for one in draw(model, 2, {"top_k": 2 + i})]
    report = check_parity(rollouts, model=model)
    assert len(str(report).splitlines()) <= 24 and report.to_dict()["tokens"] == 80


def test_the_docs_name_every_key_of_the_report(model):
    (one,) = rescored(model, draw(model, 5), PARAMS, "trainer_logprobs")
    report = check_parity([one | {"sampling_mask": [list(range(101))] * 5}], model=model).to_dict()
    documented = set(re.findall(r"`(\w+)`", (DOCS / "parity.md").read_text()))
    parts = [report, report["diagnosis"]["sampler"], report["trainer"], report["kept_sets"], report["worst"]]
    parts += report["steps"]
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
    shutil.copytree(DOCS.parent / "tests/data/dumps", "logs/exp_001")
    shutil.copy("logs/exp_001/slime_train_0.pt", "0.pt")
    page = (DOCS / "parity.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder))

    commands = re.findall(r"^nemo-logprobs (parity[^#\n]*)", page, re.MULTILINE)
    assert len(commands) == 6
    for command in commands:  # the distributed tests start ranks
        status = main(shlex.split(command.replace("--tp 2", "")))
        assert status == (3 if "logs/" in command or "0.pt" in command else 0)  # those have five tokens
    names = {"model": model}
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, names)
    assert names["report"].verdict == "match" and Path("report.html").exists()
