"""Count the Triton kernels' bytes, atomics, launches and instructions. It times nothing, and needs no GPU."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from costs import head, model, report

from nemo_logprobs.cli import bench


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "sample",
        nargs="?",
        type=bench.positive,
        default=16,
        help="how many of the --rows to count (default: 16)",
    )
    parser.add_argument(
        "--head", action="store_true", help="count each of the fused head's schedules instead"
    )
    bench.add_logits_arguments(parser)
    args = parser.parse_args(argv)
    try:
        bench.check_files(args)
    except ValueError as error:
        parser.error(str(error))

    if args.head:
        given = {name for name, value in vars(args).items() if value != parser.get_default(name)}
        if given - {"head", "json"}:
            parser.error("--head counts a small head of its own. Leave out everything but --json.")
        costs = head.build()
        text, document, status = head.as_text(costs), head.as_json(costs), 0
    else:
        sample = model.Sample(
            rows=args.sample,
            out_of=max(args.rows),
            vocab_size=args.vocab_size,
            dtypes=[*dict.fromkeys(args.dtypes)],
            settings=bench.settings_by_logits(args),
            logits_cache=args.logits_cache,
        )
        found = model.build(sample)
        text, document, status = report.as_text(found), report.as_json(found), 0 if found.costs else 2
    print(text)
    if args.json:
        Path(args.json).write_text(document)
    return status


if __name__ == "__main__":
    sys.exit(main())
