"""How the package and its tests are laid out."""

import re

from snippets import ROOT


def test_the_root_of_the_package_stays_small():
    assert len(list((ROOT / "nemo_logprobs").glob("*.py"))) <= 10


def test_no_test_file_imports_another():
    importing = re.compile(r"^\s*(from|import) test_", re.MULTILINE)
    assert not [path.name for path in (ROOT / "tests").rglob("*.py") if importing.search(path.read_text())]


def test_test_files_have_distinct_names():
    """The ranks of a pool import a test's function by the bare name of its module."""
    names = [path.name for path in (ROOT / "tests").rglob("test_*.py")]
    assert len(names) == len(set(names))
