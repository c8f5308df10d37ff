"""Check small bfloat16 files whose trainer has a fault that just doubles its error. None may be a match.

    PYTHONPATH=tests python -m parity_suites.doubled --first 100 --seeds 20

The fault is a lightly trained adapter that the trainer has off, or slightly different weights.
"""

import argparse
import collections
import copy
import random
import sys

import peft
import torch

from nemo_logprobs.parity import check_parity

from .scenes import REAL, TINY, scene, score, written
from .staged import SETTINGS, Stage

MODELS = [name for name in TINY if name != "gemma2"]  # its engine rounds as the checker does, so has no error
FAULTS = ("adapter off", "other weights")


def with_adapter(model, name, size):
    options = peft.LoraConfig(
        r=4,
        target_modules=["c_attn"] if name == "gpt2" else ["q_proj", "v_proj"],
        fan_in_fan_out=name == "gpt2",
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(copy.deepcopy(model), options).eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            weight.normal_(std=size)
    return model


@torch.no_grad()
def run(name, seed, fault, count=12, length=24):
    """The report, and how many times the sound error the trainer has. The fault grows until that is 2."""
    rng = random.Random(f"{seed} doubled")
    stage = Stage(
        scene(name, "bfloat16", seed),
        rng,
        None,
        lengths=[length] * count,
        turn=0,
        params=rng.choice(SETTINGS),
    )
    model, engine, rows = stage.scene.model, stage.scene.engine, stage.rows

    def error(first, second):
        return (torch.tensor(first) - torch.tensor(second)).abs().mean().item()

    ours, trainer = stage.each(model), [row["trainer_logprobs"] for row in rows]
    sound, size, times = error(ours, trainer), 0.001, 0
    while times < 2:
        size *= 1.5 if times < 1.5 else 1.1
        if fault == "adapter off":
            model = with_adapter(stage.scene.model, name, size)
            ours = stage.each(model)
        else:
            rng.seed(seed)
            trainer = stage.each(stage.updated(engine, size))
        times = error(ours, trainer) / sound
    if fault == "adapter off":
        adapted = with_adapter(engine, name, size)
        rows = written(rows, "sampler", [score(adapted, row) for row in rows])
    return check_parity(written(rows, "trainer", trainer), model=model), times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=[*MODELS, *REAL], default=MODELS, help="models, in turn")
    args, counts = parser.parse_args(), collections.Counter()
    for seed in range(args.first, args.first + args.seeds):
        for fault in FAULTS:
            name = args.only[seed % len(args.only)]
            report, times = run(name, seed, fault)
            print(f"{seed} {name}, {fault}, {times:.2f} times: {report!r}", file=sys.stderr)
            counts[fault, report.verdict] += 1
    for (fault, verdict), count in sorted(counts.items()):
        print(f"{fault}: {count} {verdict}")
    return int(any(verdict == "match" for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
