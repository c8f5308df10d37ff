"""`write_rollouts` and `dump_batch` leave whole lines, or nothing."""

import dataclasses
import resource
import signal

import pytest
import torch

from nemo_logprobs import KeptSets, Sampling
from nemo_logprobs.rollouts import Rollout, dump_batch, read_rollouts, write_rollouts

ROLLOUT = Rollout(prompt_token_ids=[1], token_ids=[2, 3], logprobs=[-0.5, None], text="\ud800 \u2028 é")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


def test_modes(path):
    write_rollouts(path, [ROLLOUT])
    with pytest.raises(FileExistsError, match="mode='w'"):
        write_rollouts(path, [ROLLOUT])
    path.write_text(path.read_text().rstrip())
    write_rollouts(path, [ROLLOUT], mode="a")
    assert write_rollouts(path, read_rollouts(path), mode="w") == 2
    assert list(read_rollouts(path)) == [ROLLOUT] * 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"logprobs": [0]}, "logprobs has 1"),
        ({"extra": {"Model": "m"}}, "a rollout's own"),
        ({"extra": {"when": object()}}, "JSON has no object"),
        ({"extra": {"reward": float("nan")}}, "not JSON compliant"),
    ],
)
def test_a_bad_rollout_leaves_the_old_file_or_the_lines_before_it(path, changes, cause):
    bad = dataclasses.replace(ROLLOUT, **changes)
    with pytest.raises(ValueError, match=f"Rollout 1 cannot be written: .*{cause}"):
        write_rollouts(path, [ROLLOUT, bad])
    with pytest.raises(ValueError, match="Rollout 0"):
        write_rollouts(path, [bad], mode="w")
    assert list(read_rollouts(path)) == [ROLLOUT]


def test_a_write_that_stops_halfway_is_taken_back(path):
    write_rollouts(path, [ROLLOUT])
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size * 5 // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_rollouts(path, [ROLLOUT] * 2, mode="a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(read_rollouts(path)) == [ROLLOUT] * 2


# Padding on the left; a tool's token between two turns, and padding inside and after; nothing sampled.
IDS = torch.tensor([[0, 0, 4, 5, 6, 7], [1, 2, 3, 0, 8, 0], [1, 2, 3, 4, 5, 6]])
PRESENT = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 1, 0], [1] * 6])
MASK = torch.tensor([[0, 0, 0, 0, 1, 1], [0, 1, 0, 0, 1, 0], [0] * 6])
LOGPROBS = -torch.arange(18.0).view(3, 6)
BATCH = {"input_ids": IDS, "mask": MASK, "logprobs": LOGPROBS, "attention_mask": PRESENT}


@pytest.mark.parametrize("skipped", [0, 1], ids=["whole", "last columns"])
@pytest.mark.parametrize("form", ["padded", "every place", "sampled places"])
def test_dump_batch(path, skipped, form):
    ids, mask, logprobs = (table[:, skipped:] for table in (IDS, MASK, LOGPROBS))
    kept = torch.stack([ids, torch.full_like(ids, -1)], -1)
    kept = (
        kept if form == "padded" else KeptSets.from_padded(kept if form == "every place" else kept[mask == 1])
    )
    trainer = (2 * logprobs).bfloat16().requires_grad_()
    sampling = Sampling(temperature=torch.tensor([[0.5], [2], [1]]), top_k=4, min_p_last=True)
    options = {"kept": kept, "attention_mask": PRESENT, "sampling": sampling, "dtype": torch.bfloat16}
    assert dump_batch(path, IDS, mask, logprobs, trainer, **options) == 2
    first, second = read_rollouts(path)
    assert (first.prompt_token_ids, first.token_ids, first.logprobs) == ([4, 5], [6, 7], [-4, -5])
    assert second == Rollout(
        prompt_token_ids=[1],
        token_ids=[2, 3, 8],
        logprobs=[-7, None, -10],
        trainer_logprobs=[-14, None, -20],
        loss_mask=[True, False, True],
        sampling_mask=[[2], [], [8]],
        sampling_params={"temperature": 2, "top_k": 4, "top_p": 1, "min_p": 0, "min_p_last": True},
        dtype="bfloat16",
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input_ids": IDS[0]}, "The shape of input_ids"),
        ({"input_ids": IDS.bfloat16()}, "The dtype of input_ids"),
        ({"logprobs": MASK}, "The dtype of logprobs"),
        ({"mask": MASK.tolist()}, "The type of mask is 'list'"),
        ({"kept": IDS.T[..., None]}, "The shape of kept"),
        ({"input_ids": IDS[:, 1:]}, "The shape of mask"),
        ({"input_ids": IDS.where(IDS != 8, -100)}, "Row 1 of the batch"),
        ({"logprobs": LOGPROBS[:, 1:]}, "The shape of logprobs"),
        ({"mask": MASK * 0.5}, "other than 0 and 1"),
        ({"mask": PRESENT}, "at least one token"),
        ({"mask": 1 - MASK}, "calls padding"),
        ({"kept": KeptSets.from_lists([[1]])}, "18 like mask, or 4"),
        ({"sampling": {"top_p": torch.tensor(3)}}, "top_p is 3"),
        ({"sampling": Sampling(top_p=torch.ones(3, 6))}, "one for each sequence"),
        ({"temperature": 0.7}, "temperature is not an argument"),
    ],
)
def test_a_bad_batch_writes_nothing(path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        dump_batch(path, **BATCH | changes)
    assert not path.exists()
