"""Where the tests run: a test that takes `engine` runs once for each backend and device below."""

import contextlib
import os
from typing import NamedTuple

import executor
import pytest
import torch
import variants

HAS_GPU = torch.cuda.is_available()


class Engine(NamedTuple):
    backend: str
    device: str
    reverse: bool = False  # The order in which the executor runs warps and programs.


ENGINES = [Engine("torch", "cpu"), Engine("numba", "cpu")]
if HAS_GPU:
    ENGINES += [Engine("torch", "cuda"), Engine("triton", "cuda")]
else:
    ENGINES += [Engine("triton", "cpu"), Engine("triton", "cpu", reverse=True)]
    executor.enable()

# A backend that failed its self-check would otherwise pass every test, with the torch backend's results.
NO_FALLBACK = "error:nemo_logprobs can't trust:RuntimeWarning"
os.environ["PYTHONWARNINGS"] = NO_FALLBACK


def pytest_addoption(parser):
    parser.addoption("--tier", choices=variants.TIERS, default="all", help="see tests/variants.py")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", NO_FALLBACK)
    variants.seed()  # Before xdist's workers start, which inherit it.


def pytest_report_header(config):
    return f"tier: {config.getoption('tier')}, SAMPLE={variants.seed()}"


def pytest_generate_tests(metafunc):
    if "engine" not in metafunc.fixturenames:
        return
    engines = [
        pytest.param(
            engine,
            id=f"{engine.backend}-{engine.device}{'-reversed' * engine.reverse}",
            marks=[pytest.mark.gpu] * (engine.device == "cuda")
            + [pytest.mark.triton] * (engine.backend == "triton"),
        )
        for engine in ENGINES
    ]
    metafunc.parametrize("engine", engines, indirect=True)


@pytest.fixture
def engine(request):
    backend, device, reverse = request.param
    with executor.settings(reverse=True) if reverse else contextlib.nullcontext():
        yield {"backend": backend, "device": device}


@pytest.hookimpl(tryfirst=True)  # Before -k and -m, which must not change the sample.
def pytest_collection_modifyitems(config, items):
    absent = "executor" if HAS_GPU else "gpu"
    tiers = variants.tiers([item for item in items if not item.get_closest_marker(absent)])
    wanted = {item for item, tier in tiers.items() if tier in variants.TIERS[config.getoption("tier")]}
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = [item for item in items if item in wanted]
