"""The code on a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def anchor(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def blocks(page, language):
    """`page` may end in the anchor of a second-level heading, for that section alone."""
    file, _, section = str(page).partition("#")
    text = (ROOT / file).read_text()
    if section:
        (text,) = [part for part in text.split("\n## ") if anchor(part.split("\n")[0]) == section]
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [text for given, text in fenced if given == language]


def run_snippets(page, **names):
    """Runs the page's Python from top to bottom, given the names that it leaves to the reader."""
    snippets = blocks(page, "python")
    assert snippets
    for snippet in snippets:
        exec(snippet, names)
    return names
