"""The code in the docs runs as written, and links lead somewhere."""

import ast
import re
import shlex
from types import SimpleNamespace

import pytest
import torch
from snippets import ROOT, blocks, run_snippets

from nemo_logprobs import cli
from nemo_logprobs.policy import SamplingLogprobsMixin

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
BASE = "policy:\n  generation:\n    backend: vllm\n    temperature: 0.7\n    top_k: null\n"


@pytest.mark.parametrize(
    ("page", "leaf"),
    [
        ("README.md", "logits"),
        ("docs/api.md", "student"),
        ("docs/kept-sets.md", "logits"),
        ("docs/head.md", "hidden"),
        ("docs/distillation.md", "hidden"),
    ],
)
def test_pages_that_stand_alone(page, leaf):
    assert run_snippets(page)[leaf].grad.any()


def test_the_readmes_commands_are_those_that_the_checkers_tests_run():
    (ours,), (tested,) = blocks("README.md", "sh"), blocks("docs/parity.md", "sh")
    assert set(ours.splitlines()) <= set(tested.splitlines())


def test_the_mixins_page():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
    ids, mask = torch.tensor([[1, 2, 3]]), torch.tensor([[False, True, True]])
    given = {"rollouts": [SimpleNamespace(sampling_mask=[[2], [3, 4]])], "ids": ids, "mask": mask}
    names = run_snippets("docs/mixin.md", model=model, hidden=model[0](ids), lm_head=model[1], **given)
    assert names["out"].num_kept.tolist() == [[0, 1, 2]]
    assert names["Worker"](model).loss(ids, mask, torch.zeros(1, 3), 1.0) < 0


def test_the_metrics_page():
    worker, ids = SamplingLogprobsMixin(), torch.tensor([[0, 1]])
    worker.cfg = {}
    given = {"logits": torch.zeros(1, 2, 4), "sampler_logprobs": torch.full((1, 2), 0.5).log(), "mask": ids}
    names = run_snippets("docs/metrics.md", worker=worker, input_ids=ids, data_parallel_group=None, **given)
    assert names["metrics"]["sampling_importance_ratio"] == pytest.approx(0.5)
    torch.testing.assert_close(names["weights"], torch.tensor([[0, 0.5]]))


def test_the_configs_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NRL_VLLM_USE_V1", raising=False)
    (session,) = blocks("docs/config.md", "")
    _, shown, run = session.split("$ ")
    for name, text in (("base.yaml", BASE), ("grpo.yaml", BASE), ("run.yaml", shown.split("\n", 1)[1])):
        (tmp_path / name).write_text(text)
    command, output = run.split("\n", 1)
    assert cli.main(shlex.split(command)[1:]) == 0
    assert capsys.readouterr().out.split() == output.split()
    names = run_snippets("docs/config.md", logits=torch.zeros(4), targets=torch.tensor(1))
    assert names["out"].num_kept == 4


def executed_pages(source):
    """The pages named by the test functions that call `run_snippets` or `exec`, directly or by a constant."""
    module, pages = ast.parse(source), set()
    constants = {ast.unparse(node.targets[0]): node for node in module.body if isinstance(node, ast.Assign)}
    for test in module.body:
        names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
        if getattr(test, "name", "").startswith("test_") and names & {"run_snippets", "exec"}:
            parts = [test, *(constants[name] for name in names & constants.keys())]
            pages.update(re.findall(r"['/]([\w-]+\.md)'", "\n".join(map(ast.unparse, parts))))
    return pages


def test_a_page_that_is_only_mentioned_does_not_count():
    assert executed_pages("PAGE = 'docs/a.md'\ndef test_a(): run_snippets(PAGE)") == {"a.md"}
    assert executed_pages("PAGE = 'docs/a.md'\ndef test_a(): open(PAGE)\ndef test_b(): exec('')") == set()


def test_every_pages_python_is_run_by_a_test():
    sources = [path.read_text() for path in ROOT.glob("tests/**/test_*.py")]
    executed = {page for source in sources if ".md" in source for page in executed_pages(source)}
    assert {page.name for page in PAGES if blocks(page, "python")} - executed == set()


def test_the_commands_in_the_docs_parse():
    text = "\n".join(page.read_text().replace("\\\n", "") for page in PAGES)
    commands = re.findall(r"(?:^|`|\$ |-m )nemo[-_]logprobs ([a-z]+ [^`#\n]+)", text, re.MULTILINE)
    assert len(commands) > 10
    for words in map(shlex.split, commands):
        cli._parser().parse_args(words)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_to_files_and_headings():
    links = [
        (page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    assert [
        (f, anchor) for f, anchor in links if not f.exists() or (anchor and anchor not in anchors(f))
    ] == []
