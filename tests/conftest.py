"""Where the tests run: a test that takes `engine` runs once for each backend and device below."""

import os

import interpreter
import pytest
import torch
import variants

HAS_GPU = torch.cuda.is_available()

ENGINES = [
    ("torch", "cpu"),
    ("numba", "cpu"),
    ("triton", "cpu"),  # Under the interpreter.
    ("torch", "cuda"),
    ("triton", "cuda"),
]

# Triton reads this when it is imported, and processes that the tests start inherit it.
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
if interpreter.is_on():
    interpreter.speed_up()

# A backend that failed its self-check would otherwise pass every test, with the torch backend's results.
NO_FALLBACK = "error:nemo_logprobs can't trust:RuntimeWarning"
os.environ["PYTHONWARNINGS"] = NO_FALLBACK


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", NO_FALLBACK)
    config.addinivalue_line("markers", "interpreted(n): how many variants run under Triton's interpreter")
    config.addinivalue_line("markers", "rotated(name): by default each variant gets one value of this")


def pytest_generate_tests(metafunc):
    if "engine" not in metafunc.fixturenames:
        return
    engines = [
        pytest.param(
            {"backend": backend, "device": device},
            id=f"{backend}-{device}",
            marks=[pytest.mark.gpu] if device == "cuda" else [],
        )
        for backend, device in ENGINES
        if (backend, device) != ("triton", "cpu") or interpreter.is_on()
    ]
    metafunc.parametrize("engine", engines)


@pytest.hookimpl(tryfirst=True)  # Before -k, which must not change the sample.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    left_out = variants.left_out(items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
