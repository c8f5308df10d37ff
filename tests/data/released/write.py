"""Write what a release promises: its interface, a file and a pickle of each format, and some results.

    PYTHONPATH=CHECKOUT python tests/data/released/write.py FOLDER [PART ...]

Each release has a folder, named for its commit, whose files are never written again. The interface is kept
for the latest release alone, since it includes the earlier ones'. Only documented names are used, so any
checkout will do. test_promises.py calls the same functions on today's code.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import nemo_logprobs as nl
from nemo_logprobs import cli
from nemo_logprobs.parity import check_parity
from nemo_logprobs.policy import SamplingLogprobsMixin
from nemo_logprobs.rollouts import Logprob, Rollout, write_rollouts

MODULES = (
    *("", ".compat.megatron", ".compat.nemo_rl", ".compat.transformers"),
    *(".metrics", ".parity", ".policy", ".rollouts"),
)
UNDERSCORED = ("_get_top_k_top_p_params",)

PENALTIES = {"repetition_penalty": 1.25, "presence_penalty": 0.5, "frequency_penalty": 0.25}
FILTERS = {"temperature": 0.75, "top_k": 20, "top_p": 0.875}

BENCH = {
    "bench": "--tp 1 --logits synthetic --vocab-size 512 --rows 4 --repeats 1 --allocators default "
    "--contenders ours clone",
    "bench_head": "--head 4 --rows 4 --repeats 1 --allocators default --dtypes float32",
}


# The interface


def public_names():
    """Each public function, class and member, by a name such as "nemo_logprobs:KeptSets.cat"."""
    modules = [importlib.import_module(f"nemo_logprobs{name}") for name in MODULES]
    names = [f"{module.__name__}:{name}" for module in modules for name in module.__all__]
    found = {}
    for name in names:
        module, attribute = name.split(":")
        found[name] = value = getattr(importlib.import_module(module), attribute)
        if inspect.isclass(value):
            found |= {f"{name}.{member}": getattr(value, member, None) for member in _members(value)}
    return found


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("nemo_logprobs")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    methods = ("__bool__", "__enter__", "__exit__", "__getitem__", "__len__", *UNDERSCORED)
    return sorted(name for name in names if name in methods or not name.startswith("_"))


def parameters(value):
    """The name, kind and default of each parameter, or None for what cannot be called."""
    if not callable(value):
        return None
    return [
        {"name": p.name, "kind": p.kind.name}
        | ({} if p.default is p.empty else {"default": plain(p.default)})
        for p in inspect.signature(value).parameters.values()
    ]


def flags():
    """Each command's arguments, by a name such as "bench --rows"."""
    found = {}
    for command in _commands(_parser("--help")):
        for action in _commands(_parser(command))[command]._actions:
            default = list(action.default) if isinstance(action.default, tuple) else action.default
            for flag in action.option_strings or [action.dest]:
                found[f"{command} {flag}"] = {
                    "action": type(action).__name__,
                    "nargs": action.nargs,
                    "const": action.const,
                    "default": default,
                    "required": action.required,
                    "choices": action.choices and list(action.choices),
                    "accepts": [text for text in ("0", "2", "-1", "0.5", "x") if _accepts(action, text)],
                }
    return found


def _parser(word):
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        parse_args.side_effect = SystemExit
        with contextlib.suppress(SystemExit):
            cli.main([word])
    return parse_args.call_args.args[0]


def _commands(parser):
    return next(action.choices for action in parser._actions if isinstance(action.choices, dict))


def _accepts(action, text):
    try:
        (action.type or str)(text)
    except (ValueError, argparse.ArgumentTypeError):
        return False
    return True


# Files and pickles


def plain(value):
    """All that an object shows to a user, as JSON's types."""
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "values": value.tolist()}
    if isinstance(value, nl.KeptSets):
        return {"ids": plain(value.ids), "offsets": plain(value.offsets)}
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)


def rollouts():
    """One with every field, and one with the fewest."""
    listed = [Logprob(3, -0.5, 1, "é"), Logprob(7, -1.5, 2, "b")]
    full = Rollout(
        prompt_token_ids=[1, 2],
        token_ids=[3, 4, 5],
        logprobs=[-0.5, None, -2.0],
        trainer_logprobs=[-0.25, None, -2.125],
        loss_mask=[True, False, True],
        sampling_mask=[[3, 7], [], [5]],
        ranks=[1, None, 4],
        decoded_tokens=["é", None, "\n"],
        top_logprobs=[listed, [], [Logprob(5, -2.0)]],
        prompt_logprobs=[None, -3.0],
        prompt_ranks=[None, 9],
        prompt_decoded_tokens=["<s>", "a"],
        prompt_top_logprobs=[[], listed],
        text="é\n",
        finish_reason="length",
        sampling_params=FILTERS | PENALTIES | {"seed": 1, "stop": ["."]},
        model="some/model",
        dtype="bfloat16",
        engine_kind="v1",
        engine_version="0.10.2",
        logprobs_mode="processed_logprobs",
        eos_token_id=[2],
        extra={"step": 7},
    )
    return [full, Rollout(prompt_token_ids=[1], token_ids=[2], logprobs=[-1.0])]


def parity_report():
    """Of a tiny model, with kept sets, an unusable rollout, and a trainer that forgot the filters."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(vocab_size=101, initializer_range=0.5, **sizes)
        model, sampling = transformers.LlamaForCausalLM(config).eval(), nl.Sampling(**FILTERS)
        ids = torch.ones(2, 1, dtype=torch.long)
        for _ in range(16):
            drawn = nl.log_softmax(model(ids).logits[:, -1], sampling, backend="torch").exp().multinomial(1)
            ids = torch.cat([ids, drawn], 1)
        lines = [
            {
                "prompt_token_ids": [1],
                "token_ids": tokens,
                "logprobs": nl.token_logprobs(logits, tokens, sampling, backend="torch").logprobs,
                "trainer_logprobs": nl.token_logprobs(logits, tokens, backend="torch").logprobs,
                "sampling_mask": nl.kept_sets(logits, sampling, backend="torch").to_lists(),
                "sampling_params": FILTERS,
                "logprobs_mode": "processed_logprobs",
                "engine_kind": "v1",
            }
            for logits, tokens in zip(model(ids).logits[:, :-1], ids[:, 1:], strict=True)
        ]
    return check_parity([*lines, lines[0] | {"logprobs_mode": "raw_logits"}], model=model)


def objects():
    """The classes whose pickles are promised."""
    return {
        "KeptSets": nl.KeptSets.from_lists([[5, 1, 1], None, [2]]),
        "Sampling": nl.Sampling(
            temperature=0.5, top_k=3, top_p=torch.tensor([0.5, 0.75]), keep_top_p_ties=True
        ),
    }


def bench(name):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "bench.json")
        assert cli.main(["bench", *BENCH[name].split(), "--json", str(out)]) == 0
        return json.loads(out.read_text())


# Results


def _noise(*shape):
    """Multiples of 1/64 in [-4, 4), with many ties. Integer arithmetic makes them the same everywhere."""
    index = torch.arange(torch.Size(shape).numel()).reshape(shape)
    return ((index * index * 7919 + index * 104729) % 1009 % 512 - 256) / 64


def results(backend="torch"):
    """Each case's outputs, and the gradient of their sum."""
    logits, targets = _noise(4, 96), torch.tensor([5, 40, -100, 95])
    targets[0] = logits[0].argmax()
    both, kept = nl.Sampling(**FILTERS), nl.KeptSets.from_lists([[3, int(targets[0])], None, [1], [7, 8]])
    worker = SamplingLogprobsMixin()
    worker.cfg, worker.sampling_overrides = {"generation": FILTERS | PENALTIES}, {"engine_kind": "v0"}
    ids, mask = torch.tensor([[5, 40, 40, 5]]), torch.tensor([[0, 1, 1, 1]])
    outputs = {"entropy": True, "unfiltered": True, "token_rank": True, "backend": backend}

    def scored(sampling, **options):
        return lambda x: nl.token_logprobs(x, targets, sampling, **options, **outputs)

    cases = {
        "no filter": scored(nl.Sampling(temperature=0.5)),
        "top-k": scored(nl.Sampling(top_k=7, keep_top_k_ties=False)),
        "top-p": scored(nl.Sampling(top_p=0.9), outside="-inf"),
        "min-p": scored(nl.Sampling(top_p=0.95, min_p=0.125, min_p_last=True)),
        "both": scored(both),
        "by row": scored(nl.Sampling(temperature=torch.tensor([0, 0.5, 1, 2]), top_k=torch.arange(4) * 5)),
        "replayed": scored(both, kept=kept),
        "bfloat16": lambda x: scored(both)(x.bfloat16()),
        "log_softmax": lambda x: nl.log_softmax(x, both, backend=backend),
        "top_logprobs": lambda x: nl.top_logprobs(x, 3, both, backend=backend),
        "gather_logprobs": lambda x: nl.gather_logprobs(x, ids.expand(4, 4), backend=backend),
        "head": lambda x: nl.linear_token_logprobs(x[:, :8] / 8, _noise(96, 8), targets, both, **outputs),
        "penalties": lambda x: worker.compute_logprobs(x[None], ids, token_mask=mask, **outputs),
    }
    found = {}
    for name, call in cases.items():
        out = call(leaf := logits.clone().requires_grad_())
        tensors = {"logprobs": out} if isinstance(out, torch.Tensor) else vars(out)
        tensors = {key: value for key, value in tensors.items() if value is not None}
        total = sum(t[t.isfinite()].sum() for t in tensors.values() if t.requires_grad)
        (tensors["gradient"],) = torch.autograd.grad(total, leaf)
        found[name] = {key: tensor.detach().clone() for key, tensor in tensors.items()}
    return found


def _write_json(path, entries):
    """An entry on each line."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def write(folder, part):
    if part == "interface":
        _write_json(folder / "names.json", {name: parameters(v) for name, v in public_names().items()})
        _write_json(folder / "flags.json", flags())
    elif part == "formats":
        found = objects()
        (folder / "objects.pickle").write_bytes(pickle.dumps({k: pickle.dumps(v) for k, v in found.items()}))
        _write_json(folder / "objects.json", plain(found))
        _write_json(folder / "parity.json", parity_report().to_dict())
        for name in ("rollouts.jsonl", "rollouts.jsonl.gz"):
            write_rollouts(folder / name, rollouts(), mode="w")
    elif part == "results":
        torch.save(results(), folder / "results.pt")
    else:
        _write_json(folder / f"{part}.json", bench(part))


if __name__ == "__main__":
    print("Writing with", os.path.dirname(nl.__file__))
    for part in sys.argv[2:] or ("interface", "formats", "results", *BENCH):
        write(Path(sys.argv[1]), part)
