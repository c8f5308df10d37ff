"""`nemo-logprobs config FILE`: what a config makes its engine draw from, and what the engine reports."""

from __future__ import annotations

import argparse
import dataclasses
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import print_escaped, printable

if TYPE_CHECKING:
    from ..config.load import SamplingConfig

_KEYWORDS = ("engine_kind", "engine_version", "logprobs_mode", "dtype", "model")
_ENGINES = "v0, v1, transformers, sglang, slime, megatron, trtllm"
_LONGEST_CELL = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a trainer's or an engine's config, in YAML, JSON or TOML"
    )
    parser.add_argument("--engine-kind", metavar="KIND", help=f"{_ENGINES} (default: the file's)")
    parser.add_argument("--engine-version", metavar="VERSION", help="vLLM's or SGLang's, such as 0.10.2")
    parser.add_argument("--logprobs-mode", metavar="MODE", help="raw_logprobs or processed_logprobs")
    parser.add_argument("--dtype", help="of the engine's logits, to which V0 rounds its parameters")
    parser.add_argument("--model", help="the checkpoint's folder or name, for its defaults and its tokenizer")


def run(args: argparse.Namespace) -> int:
    from ..config.load import resolve

    keywords = {name: getattr(args, name) for name in _KEYWORDS}
    config = resolve(args.file, keywords, spell_words=bool(args.model)).config
    print_escaped("\n".join(map(printable, _lines(config))))
    return 0


def _lines(config: SamplingConfig) -> Iterator[str]:
    yield f"Engine:    {config.engine} ({config.origins['engine']})"
    yield f"Logprobs:  {config.logprobs_mode} ({config.origins['logprobs_mode']})"
    yield ""
    rows = [("setting", "drawn", "reported", "origin"), *_rows(config)]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    for *cells, origin in rows:
        yield "  ".join([*map(str.ljust, cells, widths), origin])
    for note in config.notes:
        yield ""
        yield from textwrap.wrap(
            f"Note: {printable(note)}", 100, break_long_words=False, break_on_hyphens=False
        )


def _rows(config: SamplingConfig) -> Iterator[tuple[str, str, str, str]]:
    from ..sampling import FLAGS, OFF

    drawn, reported = config.drawn, config.reported
    for name in OFF:
        yield name, _cell(getattr(drawn, name)), _cell(getattr(reported, name)), config.origins[name]
    matters = {  # a flag matters only while its filters are on
        "keep_top_k_ties": lambda one: one.top_k,
        "keep_top_p_ties": lambda one: one.top_p,
        "min_p_last": lambda one: one.min_p and not one.top_p_first,
        "top_p_first": lambda one: one.top_p and (one.top_k or one.min_p),
    }
    for name in FLAGS:
        if matters[name](drawn):
            as_reported = _cell(getattr(reported, name)) if matters[name](reported) else "-"
            yield name, _cell(getattr(drawn, name)), as_reported, config.origins[name]
    for field in dataclasses.fields(config.edits):
        if (value := getattr(config.edits, field.name)) != field.default:
            as_reported = _cell(value) if config.reports_edits else "off"
            yield field.name, _cell(value), as_reported, config.origins[field.name]


def _cell(value: Any) -> str:
    if isinstance(value, tuple) and len(str(value)) > _LONGEST_CELL:
        return f"{len(value)} entries" if len(value) > 1 else "1 entry"
    return "off" if value is None else str(list(value) if isinstance(value, tuple) else value)
