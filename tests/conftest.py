"""Where the tests run: a test that takes `engine` runs once for each backend and device below."""

import os

import pytest
import torch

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


def pytest_generate_tests(metafunc):
    if "engine" not in metafunc.fixturenames:
        return
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    engines = [
        pytest.param(
            {"backend": backend, "device": device},
            id=f"{backend}-{device}",
            marks=[pytest.mark.gpu] if device == "cuda" else [],
        )
        for backend, device in ENGINES
        if (backend, device) != ("triton", "cpu") or interpreted
    ]
    metafunc.parametrize("engine", engines)


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
