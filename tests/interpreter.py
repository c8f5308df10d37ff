"""Triton's interpreter, which runs the kernels on CPU tensors at a few rows a second."""

import dataclasses
import functools
import os
import types

ENGINE = {"backend": "triton", "device": "cpu"}


def is_on():
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def speed_up():
    """Halves its time by dropping work that affects no result. The doctor's tests run without this."""
    from triton.runtime import interpreter

    # It checks each int32 operation for overflow, and outside debug mode discards the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It swaps triton.language for its own at each launch and each call of tl.sum. Once is enough.
    swap, modules = interpreter._patch_lang, set()

    def swap_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            swap(function)
        return types.SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = swap_once
