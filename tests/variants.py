"""Which tests, and which of their variants, run in each tier.

The quick tier has every test that isn't marked `slow`, and the slow tier has the rest.
`@pytest.mark.sample(quick, total)` divides a test's variants, for each engine: the quick tier gets `quick` of
them, and the slow tier more until there are `total`. With no `total`, the slow tier takes all the rest.

The draw is seeded by git's hash of the package's folder, so in time it reaches every variant.
SAMPLE=SEED repeats another commit's draw. With SAMPLE=every, the slow tier leaves nothing out.
"""

import collections
import contextlib
import os
import random
import subprocess
from pathlib import Path

TIERS = {"quick": {"quick"}, "slow": {"slow"}, "all": {"quick", "slow"}}
QUICK_VARIANTS = 2  # For each engine, of a test that takes one and has no `sample` marker.


def seed():
    if not os.environ.get("SAMPLE"):
        os.environ["SAMPLE"] = "0"  # Outside a git checkout.
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short=7", "HEAD:nemo_logprobs"]
            os.environ["SAMPLE"] = subprocess.check_output(command, text=True, stderr=subprocess.PIPE).strip()
    return os.environ["SAMPLE"]


def draw(name, values, total=None):
    """Some of the values, in a random order that depends on the name. For those that tests must share."""
    shuffled = random.Random(f"{seed()} {name}").sample(list(values), len(values))
    return shuffled if seed() == "every" else shuffled[:total]


def in_turn(name):
    """A `total` for `sample`, which lets one of the costliest tests run on each commit."""
    return int(name in draw("costliest", ["rehearsal", "every contender", "transposed"], 1))


def tiers(items):
    """The tier of each test that runs in one."""
    groups = collections.defaultdict(list)
    for item in items:
        engine = item.callspec.params.get("engine") if hasattr(item, "callspec") else None
        groups[item.nodeid.partition("[")[0], engine and (engine.backend, engine.device)].append(item)

    found = {}
    for (name, engine), tests in groups.items():
        marker = tests[0].get_closest_marker("sample")
        quick, total = _sizes(*marker.args, **marker.kwargs) if marker else (engine and QUICK_VARIANTS, None)
        drawn = draw(f"{name} {engine}", tests, total)
        found |= dict.fromkeys(drawn, "slow")
        found |= dict.fromkeys(
            [test for test in drawn if not test.get_closest_marker("slow")][:quick], "quick"
        )
    return found


def _sizes(quick, total=None):
    return quick, total
