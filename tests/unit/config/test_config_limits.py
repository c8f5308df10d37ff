"""A few lines that would expand to gigabytes are refused, and a config that is merely large is read."""

import json
import tracemalloc

import pytest

from nemo_logprobs.cli import main
from nemo_logprobs.policy import load_sampling


def levels(first, each):
    """Nine levels, each of which refers nine times to the one before."""
    return "\n".join([first, *(each(n, n - 1) for n in range(1, 10))])


ALIASES = levels("a0: &a0 [1]", lambda n, m: f"a{n}: &a{n} [{', '.join([f'*a{m}'] * 9)}]")
MERGES = levels("a0: &a0 {b: 1}", lambda n, m: f"a{n}: &a{n} {{<<: [{', '.join([f'*a{m}'] * 9)}]}}")
BOMBS = {
    "aliases": ("a.yaml", ALIASES + "\nbad_words: *a9", "300,000 values"),
    "merges": ("a.yaml", MERGES, "300,000 values"),
    "aliases of a text": ("a.yaml", f"a: &a {'x' * 10_000}\nb: [{'*a,' * 1000}]", "4,000,000 characters"),
    "${}": (
        "a.yaml",
        levels("a0: xxxxxxxx", lambda n, m: f"a{n}: " + f"${{a{m}}}" * 9) + "\ntop_k: ${a9}",
        "4,000,000 characters",
    ),
    "${} of lists": (
        "a.json",
        json.dumps({"a0": "x" * 99, **{f"a{n + 1}": [f"${{a{n}}}"] * 9 for n in range(9)}, "top_k": "${a9}"}),
        "4,000,000 characters",
    ),
    "a long ${}": ("a.yaml", "a: 1\ntop_k: " + "${a}" * 2000, "4,000 characters of"),
    "a merge of itself": ("a.yaml", "a: &a {b: 1, <<: [*a, *a]}", "its own anchor"),
    "empty lists": ("a.json", '{"a": [' + "[]," * 10**6 + "[]]}", "300,000 values"),
    "deep YAML": ("a.yaml", "a: " + "[" * 100 + "]" * 100, "64 levels"),
    "deep JSON": ("a.json", '{"a": ' + "[" * 100_000, "64 levels"),
    "deep TOML": ("a.toml", "a = " + "[" * 10_000, "64 levels"),
    "a deep TOML key": ("a.toml", "a" + ".a" * 50_000 + " = 1", "64 levels"),
    "a base-60 number": ("a.yaml", "top_k: 1" + ":1" * 100_000, "positive integer"),
    "optional parents": ("a.yaml", "defaults: [" + "optional a: b," * 1000 + "]", "256 files"),
}


@pytest.mark.parametrize(("name", "text", "limit"), BOMBS.values(), ids=BOMBS)
def test_what_would_run_away_is_refused(name, text, limit, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    assert main(["config", str(tmp_path / name)]) == 2
    error = capsys.readouterr().err
    assert name in error and limit in error and len(error) < 600


def test_nine_levels_of_inheritance_from_nine_parents(tmp_path):
    (tmp_path / "0.yaml").write_text("top_k: 1")
    for n in range(1, 10):
        (tmp_path / f"{n}.yaml").write_text(f"defaults: [{f'{n - 1}.yaml,' * 9}]")
    with pytest.raises(ValueError, match="256 files"):
        load_sampling(tmp_path / "9.yaml")


def test_a_file_of_gigabytes_is_not_read(tmp_path):
    with (tmp_path / "a.yaml").open("wb") as file:
        file.truncate(3 * 10**9)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"a\.yaml .* 4,000,000 bytes"):
            load_sampling(tmp_path / "a.yaml")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_mapping_that_contains_itself():
    source = {"backend": "vllm", "inner": {}}
    source["inner"] |= {"outer": source, "top_p": 0.5}
    with pytest.raises(ValueError, match=r"has inner\.top_p\. "):
        load_sampling(source)


@pytest.mark.slow
def test_a_list_of_every_token_is_within_the_limits(tmp_path):
    (tmp_path / "a.yaml").write_text(f"allowed_token_ids: {list(range(152_000))}")
    assert len(load_sampling(tmp_path / "a.yaml").edits.allowed_token_ids) == 152_000
