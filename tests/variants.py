"""Which variants of a test run, so that the whole suite fits CI's half hour on a slow machine.

`@pytest.mark.rotated("size")` runs each combination of the other parameters with one value of `size`, and
`thinned` gives the smaller of two amounts of work. ALL_VARIANTS=1 turns both off, as does having a GPU.

Triton's interpreter is slower still, so `@pytest.mark.interpreted(n)` gives it n of a test's variants, evenly
spread and ending with the last, and without ALL_VARIANTS only the last. INTERPRET_ALL=1 gives it them all.
"""

import collections
import os
import random

import interpreter
import torch

EVERY = os.environ.get("ALL_VARIANTS") == "1" or torch.cuda.is_available()


def thinned(some, every):
    return every if EVERY else some


def left_out(items):
    """The same on every run, whichever tests were asked for."""
    interpreted, rotated = collections.defaultdict(list), collections.defaultdict(list)
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("engine") == interpreter.ENGINE and (marker := item.get_closest_marker("interpreted")):
            interpreted[item.function, thinned(min(marker.args[0], 1), marker.args[0])].append(item)
        elif marker := item.get_closest_marker("rotated"):
            others = repr([value for name, value in params.items() if name != marker.args[0]])
            rotated[item.function, others].append(item)

    dropped = set()
    for (_, count), tests in interpreted.items() if os.environ.get("INTERPRET_ALL") != "1" else ():
        sample = {tests[-1 - turn * (len(tests) - 1) // max(count - 1, 1)] for turn in range(count)}
        dropped |= set(tests) - sample
    for tests in () if EVERY else rotated.values():
        # Not in turn, which would keep step with the dtypes and shardings that tests take in turn.
        dropped |= set(tests) - {random.Random(tests[0].name).choice(tests)}
    return dropped
