"""The README's two-rank example, as a user starts it."""

import pytest
from pool import torchrun
from snippets import ROOT

pytestmark = [pytest.mark.own_processes, pytest.mark.slow]


def test_both_ranks_get_the_unsplit_results():
    status, output = torchrun(ROOT / "scripts/two_ranks.py")
    assert status == 0, output
    assert output.count("has 16,000 columns") == 2, output
