"""The code on a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for given, text in fenced if given == language]


def run_snippets(page, **names):
    """Runs the page's Python from top to bottom, given the names that it leaves to the reader."""
    snippets = blocks(page, "python")
    assert snippets
    for snippet in snippets:
        exec(snippet, names)
    return names
