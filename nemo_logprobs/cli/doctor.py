"""`nemo-logprobs doctor`: what is installed, and whether it gives the right answers on this hardware."""

from __future__ import annotations

import argparse

from .bench import BACKENDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    parser.add_argument("--backend", choices=BACKENDS, help="default: the one that a call would use")
    parser.epilog = (
        "To shard the cases over N ranks: torchrun --nproc-per-node N -m nemo_logprobs doctor. "
        "Exit status: 0 all passed, 1 a self-check or a case failed, 2 an error stopped the run."
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from ..conformance import CASES, doctor, large_cases
    from ..distributed import launch

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    cases = (*CASES, *large_cases()) if device == "cuda" else CASES
    passed = launch.run(doctor.examine, cases, args.backend, ranks=None, device=device, threads=1)
    return 1 if passed is False else 0  # under torchrun it is None on every rank but 0
