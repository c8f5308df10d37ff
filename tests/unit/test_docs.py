"""The code in the docs runs as written, and links lead somewhere."""

import ast
import re
import shlex
from importlib import import_module
from types import SimpleNamespace

import pytest
import rollouts_checkpoint
import torch
from snippets import ROOT, anchor, blocks, run_snippets
from toy_nemo_rl import toy_nemo_rl

from nemo_logprobs import Sampling, cli, reference
from nemo_logprobs.policy import SamplingLogprobsMixin

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
SEED = 5  # with which a completion of the last step ends early
BASE = "policy:\n  generation:\n    backend: vllm\n    temperature: 0.7\n    top_k: null\n"


@pytest.mark.parametrize(
    ("page", "leaf"), [("README.md", "logits"), ("docs/api.md", "hidden"), ("docs/head.md", "hidden")]
)
def test_pages_that_stand_alone(page, leaf):
    assert run_snippets(page)[leaf].grad.any()


def test_the_readmes_commands_are_those_that_the_checkers_tests_run():
    (ours,), (tested,) = blocks("README.md", "sh"), blocks("docs/parity.md", "sh")
    assert set(ours.splitlines()) <= set(tested.splitlines())


def test_the_mixins_section():
    worker = run_snippets("docs/models.md#the-mixin")["Worker"]()
    logits, ids = torch.tensor([0.6, 0.35, 0.05]).log().expand(1, 2, 3), torch.tensor([[0, 1]])
    loss = worker.loss(logits, ids, torch.tensor([[False, True]]), torch.zeros(1, 2), 1.0)
    assert loss.item() == pytest.approx(-0.35 / 0.95)


def test_the_own_loop_is_on_policy_and_passes_the_checker(tmp_path, monkeypatch):
    """The checkpoint has dropout, and sampling defaults that would spoil the ratio if they were used."""
    (program,) = blocks("docs/own-loop.md", "python")
    program = program.replace("HuggingFaceTB/SmolLM2-135M-Instruct", rollouts_checkpoint.save(tmp_path))
    monkeypatch.chdir(tmp_path)
    names = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(SEED)
        exec(program, names)
    assert not names["prompts"].attention_mask.all() and not names["sampled"].all()
    assert (names["ratio"] - 1).abs().max() < 1e-4
    assert names["metrics"]["kept_mass"] < 0.95
    assert names["log_ratio"].abs().max() > 1e-3  # so the first step moved the policy
    report = names["report"].to_dict()
    assert (report["verdict"], report["trainer"]["tokens"]) == ("match", report["tokens"])


def test_nemo_rls_section(tmp_path):
    logits = torch.randn(2, 4, 30, generator=torch.Generator().manual_seed(0))
    ids, worker = logits.argmax(-1).roll(1, 1), SamplingLogprobsMixin()
    worker.cfg = {"generation": {"top_p": 0.9, "vllm_cfg": {"logprobs_mode": "processed_logprobs"}}}
    given = {"self": worker, "logits": logits, "input_ids": ids, "seq_index": None}
    data = {"input_ids": ids, "token_mask": torch.ones_like(ids)}
    with toy_nemo_rl(tmp_path):
        names = run_snippets("docs/trainers.md#nemo-rl", data=data, **given)
        params = SimpleNamespace(top_k=None, top_p=0.9)
        installed = import_module("nemo_rl.algorithms.loss.utils").prepare(logits, ids, params)
    exact = reference.token_logprobs(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), Sampling(top_p=0.9))
    for found in (installed, names["logprobs"][:, 1:], names["next_token_logprobs"]):
        torch.testing.assert_close(found.flatten(), exact.logprobs.float())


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
            pages.update(re.findall(r"['/]([\w-]+\.md(?:#[\w-]+)?)'", "\n".join(map(ast.unparse, parts))))
    return pages


def test_a_page_that_is_only_mentioned_does_not_count():
    assert executed_pages("PAGE = 'docs/a.md'\ndef test_a(): run_snippets(PAGE)") == {"a.md"}
    assert executed_pages("PAGE = 'docs/a.md'\ndef test_a(): open(PAGE)\ndef test_b(): exec('')") == set()


def test_every_pages_python_is_run_by_a_test():
    sources = [path.read_text() for path in ROOT.glob("tests/**/test_*.py")]
    executed = {page for source in sources if ".md" in source for page in executed_pages(source)}
    paths = [page if page == "README.md" else f"docs/{page}" for page in executed - {"a.md"}]
    run = {block for path in paths for block in blocks(path, "python")}
    assert [block for page in PAGES for block in blocks(page, "python") if block not in run] == []


def test_the_commands_in_the_docs_parse():
    text = "\n".join(page.read_text().replace("\\\n", "") for page in PAGES)
    commands = re.findall(r"(?:^|`|\$ |-m )nemo[-_]logprobs ([a-z]+ [^`#\n]+)", text, re.MULTILINE)
    assert len(commands) > 8
    for words in map(shlex.split, commands):
        cli._parser().parse_args(words)


def anchors(page):
    return set(map(anchor, re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)))


def test_links_lead_to_files_and_headings():
    links = [
        (page.parent / file if file else page, heading)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    assert [(f, at) for f, at in links if not f.exists() or (at and at not in anchors(f))] == []
