"""The `nemo-logprobs` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`.

Only `run` imports the library, so that `--help` does not wait for torch.
"""

from __future__ import annotations

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence

from .. import __version__
from ..text import printable

_COMMANDS = {
    "parity": "check a sampler's recorded logprobs against a sharded model",
    "record": "sample from vLLM, a server or transformers, and write a rollout file",
    "config": "show what a config makes its engine draw from and report",
    "bench": "measure time, memory and traffic against other implementations",
    "doctor": "report versions and devices, and check the results on this hardware",
}

_EXTRAS = {
    "transformers": "parity",
    "tqdm": "parity",
    "urllib3": "parity",
    **dict.fromkeys(["yaml", "omegaconf", "tokenizers", "huggingface_hub"], "config"),
    "numba": "numba",
    "filelock": "numba",
    "triton": "triton",
    "megatron": "megatron",
}
"""For each optional module, the extra that installs it."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for an error, and 130 for Ctrl-C."""
    try:
        args = _parser().parse_args(argv)
        return args.run(args)
    except KeyboardInterrupt:
        print("\nnemo-logprobs: interrupted", file=sys.stderr)
        return 130
    except ImportError as error:
        message = str(error)
        if extra := _EXTRAS.get((error.name or "").partition(".")[0]):
            message += f". Install the {extra} extra: pip install '.[{extra}]' in a clone of nemo-logprobs."
    except (ValueError, OSError) as error:
        message = str(error)
    except Exception as error:
        # Left to Python this would exit with 1, which a caller of `parity` reads as a mismatch.
        traceback.print_exc()
        message = f"unexpected {type(error).__name__}: {error}"
    print("nemo-logprobs: error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nemo-logprobs", description="Logprobs over sharded logits that match the sampler's."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        # Without abbreviations, a new flag never changes the meaning of a command line that worked.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module = importlib.import_module(f"{__name__}.{name}")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def print_escaped(text: str) -> None:
    """Print, with a backslash escape for each character that stdout's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
