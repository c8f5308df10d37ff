"""`nemo-logprobs record`: sample from an engine, and write a rollout file. `parity` shares its flags."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import inspect
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import printable

if TYPE_CHECKING:
    from ..rollouts import Engine, Rollout

_NUMBERS = {
    **{"temperature": float, "top_k": int, "top_p": float, "min_p": float},
    **{"repetition_penalty": float, "presence_penalty": float, "frequency_penalty": float},
    **{"min_tokens": int, "max_tokens": int},
}
_FLAGS: dict[str, dict[str, Any]] = {
    "--engine": {
        "choices": ("auto", "vllm", "server", "transformers"),
        "help": "default: the server if there is a --url, else vLLM if it is installed, else transformers",
    },
    "--url": {"help": "of a vLLM, SGLang or other OpenAI-compatible server"},
    "--api-key-env": {"metavar": "NAME", "help": "the variable with its key (default: VLLM_API_KEY)"},
    "--timeout": {"type": float, "metavar": "S", "help": "how long it may stay silent (default: 300)"},
    "--fallback": {"action": "store_true", "help": "use transformers if vLLM is missing or fails to load"},
    "--engine-arg": {
        "action": "append",
        "metavar": "KEY=VALUE",
        "help": "a keyword for the engine, such as max_model_len=4096; may be repeated",
    },
    "--config": {"metavar": "FILE", "help": "a trainer's config, for the model and settings; flags win"},
    "--prompts": {"metavar": "FILE", "help": "JSON Lines or .txt (default: some built-in texts)"},
    **{f"--{name.replace('_', '-')}": {"type": kind, "metavar": "X"} for name, kind in _NUMBERS.items()},
    "--stop": {"action": "append", "metavar": "TEXT", "help": "end a sample at this text; may be repeated"},
    "--json-schema": {"metavar": "FILE", "help": "constrain the samples to this schema"},
    "--samples": {"type": int, "metavar": "N", "help": "for each prompt (default: 1)"},
    "--seed": {"type": int, "help": "default: 0"},
    "--batch-size": {"type": int, "metavar": "N", "help": "samples at once (default: 256; transformers 16)"},
}
_ONLY_FOR = {"--url": "server", "--api-key-env": "server", "--timeout": "server", "--fallback": "vllm"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="JSON Lines, or .gz")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    parser.add_argument("--top-logprobs", type=int, default=0, metavar="N", help="list the N likeliest too")
    parser.add_argument("--prompt-logprobs", action="store_true", help="report on the prompts' tokens too")
    add_sampling_arguments(parser, parser.add_argument_group("what to load; for a server, what it runs"))


def add_sampling_arguments(parser: argparse.ArgumentParser, origin: argparse._ArgumentGroup) -> None:
    """The flags of `sample`. Those that describe the model and the engine go in the group `origin`."""
    origin.add_argument("--model", metavar="M", help="a folder or a hub name")
    origin.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that comes with the checkpoint"
    )
    origin.add_argument("--dtype", help="float32, bfloat16 or float16")
    origin.add_argument("--engine-kind", metavar="KIND", help="v0 or v1 for vLLM, or another engine's name")
    origin.add_argument("--logprobs-mode", metavar="MODE", help="processed_logprobs or raw_logprobs")
    group = parser.add_argument_group(
        "how to sample (default: temperature 1, no filter or penalty, 64 tokens)"
    )
    for flag, options in _FLAGS.items():
        spellings = ("-n", flag) if flag == "--samples" else (flag,)
        group.add_argument(*spellings, default=None, **options)


def run(args: argparse.Namespace) -> int:
    from ..rollouts import write_rollouts

    out = args.output
    require_writable("--output", out, {"the prompts": args.prompts, "the config": args.config})
    if out.exists() and not args.overwrite:
        raise FileExistsError(f"{out} exists. Choose another --output, or pass --overwrite.")
    rollouts = sample(args, top=args.top_logprobs, prompt=args.prompt_logprobs)
    count = write_rollouts(out, rollouts, mode="w" if args.overwrite else "x")
    print(printable(f"Wrote {count} rollouts to {out}."))
    return 0


def require_writable(flag: str, out: Path, others: dict[str, Any]) -> None:
    """Raise unless `out` can be written, and is none of the command's other files."""
    for what, path in others.items():
        with contextlib.suppress(OSError):  # from samefile, if either does not exist
            if path and (out.resolve() == Path(path).resolve() or out.samefile(path)):
                raise ValueError(f"{flag} {out} would overwrite {what}. Choose another path.")
    if out.is_dir() or not out.parent.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise ValueError(f"{flag} {out} cannot be written. Give a file's path, in a folder that exists.")


def sampling_flags(args: argparse.Namespace) -> list[str]:
    """The "how to sample" flags that were given."""
    return [flag for flag in _FLAGS if vars(args)[flag[2:].replace("-", "_")] is not None]


def sample(args: argparse.Namespace, top: int = 0, prompt: bool = False) -> Iterator[Rollout]:
    """The rollouts that the flags ask for, a batch at a time. `top` and `prompt` are `LogprobRequest`'s."""
    from ..rollouts.prompts import BUILT_IN, read_prompts
    from ..rollouts.reader import read_values
    from ..rollouts.record import ORIGIN, origin_value
    from ..rollouts.request import LogprobRequest, read_arguments

    request = LogprobRequest(top=top, prompt=prompt)
    stated: dict[str, Any] = {
        name: origin_value(name, value) for name in ORIGIN if (value := vars(args).get(name)) is not None
    }
    sampling, configured = _read_config(args.config, stated) if args.config else ({}, {})
    flags = {name: vars(args)[name] for name in (*_NUMBERS, "stop", "seed")} | {"n": args.samples}
    sampling = {"seed": 0} | sampling | {name: value for name, value in flags.items() if value is not None}
    if args.json_schema:
        schemas = [schema for _, schema in read_values(args.json_schema, lambda schema: schema)]
        sampling["json_schema"] = schemas[0] if len(schemas) == 1 else schemas
    prompts = read_prompts(args.prompts) if args.prompts else BUILT_IN
    read_arguments(sampling, len(prompts))  # fail now, rather than after the model has loaded

    def progress(done: int, total: int) -> None:
        print(f"Sampled {done} of {total}", file=sys.stderr)

    with _engine(args, stated, configured | stated) as engine:
        for rollout in engine._generate(prompts, request, args.batch_size, progress, sampling):
            if args.url:  # a server doesn't say all that it runs
                told = stated.keys() - {"engine_kind"} if rollout.engine_kind == "sglang" else stated
                unknown = {k: v for k, v in configured.items() if getattr(rollout, k) is None}
                rollout = dataclasses.replace(rollout, **unknown | {k: stated[k] for k in told})
            for name in ("engine_kind", "engine_version"):
                actual = getattr(rollout, name)
                if stated.get(name) not in (None, actual) and "fallback" not in rollout.extra:
                    flag = "--" + name.replace("_", "-")
                    raise ValueError(f"{flag} is {stated[name]}, but the engine's is {actual}. Leave it out.")
            yield rollout


def _read_config(path: str, stated: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sampling arguments in a trainer's config, and what it says of the engine."""
    from ..config.load import resolve
    from ..config.values import EDITS
    from ..rollouts.record import configured_origin
    from ..sampling import OFF

    resolved = resolve(path, stated, spell_words=False)
    config, settings = resolved.config, resolved.stated
    sampling = {name: getattr(config.drawn, name) for name in OFF}
    sampling |= {name: getattr(config.edits, name) for name in (*EDITS, "stop_token_ids")}
    origin = {"logprobs_mode": config.logprobs_mode}
    if resolved.engine_kind == "v0":
        origin["engine_kind"] = "v0"
    unstated = settings.keys() & {"model", "dtype"} - stated.keys()
    return sampling, origin | configured_origin(settings, unstated)


def _engine(args: argparse.Namespace, stated: dict[str, Any], wanted: dict[str, Any]) -> Engine:
    """`stated` is what the flags say of the engine, and `wanted` adds what the config says."""
    from ..rollouts import ServerEngine, TransformersEngine, VLLMEngine
    from ..rollouts.engines import vllm

    kind = args.engine if args.engine not in (None, "auto") else None
    kind = kind or ("server" if args.url else "vllm" if vllm.installed() or args.fallback else "transformers")
    for flag in sampling_flags(args):
        if (owner := _ONLY_FOR.get(flag, kind)) != kind:
            raise ValueError(f"{flag} is for --engine {owner}, but the engine is {kind}. Leave it out.")
    options = {name: wanted.get(name) for name in ("model", "dtype", "logprobs_mode")}
    if kind == "server":
        options = {"model": wanted.get("model"), "logprobs_mode": stated.get("logprobs_mode")}
        options |= {"url": args.url, "api_key_env": args.api_key_env, "timeout": args.timeout}
    elif kind == "vllm":
        options["fallback"] = args.fallback
        if wanted.get("engine_kind") in ("v0", "v1"):
            os.environ["VLLM_USE_V1"] = wanted["engine_kind"][1]
    else:
        options["device"] = vars(args).get("device")
    options = {name: value for name, value in options.items() if value is not None}
    if args.trust_remote_code and kind != "server":
        options["trust_remote_code"] = True
    options |= map(_keyword, args.engine_arg or ())
    if (needed := "url" if kind == "server" else "model") not in options:
        raise ValueError(f"There is nothing to sample from. Pass --{needed}.")
    engine = {"server": ServerEngine, "vllm": VLLMEngine, "transformers": TransformersEngine}[kind]
    try:
        inspect.signature(engine).bind(**options)
    except TypeError as error:
        raise ValueError(f"--engine-arg does not suit {kind}: it {error}. Leave that out.") from None
    source = "the server" if kind == "server" else f"{options['model']} ({kind})"
    print(printable(f"Sampling from {source}"), file=sys.stderr)
    return engine(**options)


def _keyword(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is JSON if it can be, and otherwise text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--engine-arg is {text!r}. It must be KEY=VALUE.")
    with contextlib.suppress(ValueError):
        value = json.loads(value.lower() if value in ("True", "False") else value)
    return key.strip().replace("-", "_"), value
