"""A test that takes `size` runs once for each size of group, or for those that `@pytest.mark.sizes` names."""

import contextlib
import os

import pytest
import torch.distributed as dist
from pool import Pool, Torchrun

UNDER_TORCHRUN = dist.is_torchelastic_launched()
WORLD_SIZE = int(os.environ["WORLD_SIZE"]) if UNDER_TORCHRUN else 4


def pytest_configure(config):
    config.addinivalue_line("markers", "sizes(*sizes): the sizes of group that the test runs on")
    config.addinivalue_line(
        "markers", "own_processes: starts its own ranks, so it is left out under torchrun"
    )


def pytest_generate_tests(metafunc):
    if "size" in metafunc.fixturenames and "pool" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("sizes")
        sizes = marker.args if marker else sorted({1, 2, 3, 4, WORLD_SIZE})
        metafunc.parametrize("size", sizes, ids="{}ranks".format)


@pytest.hookimpl(wrapper=True)  # Before the sample is drawn.
def pytest_collection_modifyitems(config, items):
    def applies(item):
        if "pool" not in getattr(item, "fixturenames", ()):
            return not (UNDER_TORCHRUN and item.get_closest_marker("own_processes"))
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("size", 1) <= WORLD_SIZE

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    return (yield)


@pytest.fixture(scope="session")
def pool():
    with contextlib.closing(Torchrun() if UNDER_TORCHRUN else Pool(WORLD_SIZE)) as pool:
        yield pool
