"""The samples that releases wrote."""

import json

from snippets import ROOT

RELEASED = ROOT / "tests/data/released"
RELEASES = ("1de3ca7", "fe3eb03")


def released(name, release=RELEASES[-1]):
    return json.loads((RELEASED / release / f"{name}.json").read_text())


def keys(value, path=""):
    """The path of every key in some JSON. The items of a list share theirs, and so do the kernels."""
    if path.endswith("/kernels") and isinstance(value, dict):  # by name, which is data
        value = list(value.values())
    if isinstance(value, dict):
        return {at for key, item in value.items() for at in (f"{path}/{key}", *keys(item, f"{path}/{key}"))}
    return {at for item in value for at in keys(item, path)} if isinstance(value, list) else set()
