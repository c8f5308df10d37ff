"""`write_rollouts` and `dump_batch` leave whole lines, or nothing."""

import dataclasses
import gzip
import itertools
import os
import resource
import signal
import types
import warnings

import pytest
import torch

from nemo_logprobs import KeptSets, Sampling
from nemo_logprobs.rollouts import Rollout, dump_batch, read_rollouts, torn, write_rollouts
from nemo_logprobs.rollouts.dumps import open_file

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


def test_a_trainer_version_without_token_versions_is_the_users_own_key(path):
    path.write_text(
        '{"prompt_token_ids": [1], "token_ids": [2], "logprobs": [0], "trainer_version": "0.9.1"}'
    )
    write_rollouts(path, read_rollouts(path), mode="w")
    (one,) = read_rollouts(path)
    assert (one.trainer_version, one.extra) == (None, {"trainer_version": "0.9.1"})


@pytest.mark.parametrize("versions", [{"tokenizer": 2}, [1, 2, 3], ["a", "b"], 7], ids=str)
def test_token_versions_of_another_shape_are_kept_whole(path, versions):
    own = dataclasses.replace(ROLLOUT, extra={"token_versions": versions, "trainer_version": "0.9.1"})
    write_rollouts(path, [ROLLOUT, own, own])
    with pytest.warns(UserWarning, match="line 2: token_versions is kept in extra") as caught:
        assert list(read_rollouts(path)) == [ROLLOUT, own, own]
    assert len(caught) == 1
    with pytest.raises(ValueError, match="token_versions"):
        write_rollouts(path, [dataclasses.replace(ROLLOUT, token_versions=versions)], mode="w")


def test_a_trainer_version_of_another_shape_leaves_the_token_versions(path):
    own = dataclasses.replace(ROLLOUT, token_versions=[1, 2], extra={"trainer_version": "step-2"})
    write_rollouts(path, [own])
    with pytest.warns(UserWarning, match="line 1: trainer_version is kept in extra"):
        assert list(read_rollouts(path)) == [own]


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_a_file_that_is_added_to_itself_doubles(tmp_path, name):
    write_rollouts(path := tmp_path / name, [ROLLOUT] * 3)
    bounded = itertools.islice(read_rollouts(path), 20)  # so that a failure does not fill the disk
    assert write_rollouts(path, bounded, mode="a") == 3
    assert list(read_rollouts(path)) == [ROLLOUT] * 6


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


@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_a_full_disk_loses_nothing(tmp_path, name, mode):
    write_rollouts(path := tmp_path / name, [ROLLOUT])
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size * 5 // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"), warnings.catch_warnings(record=True):
            write_rollouts(path, [ROLLOUT] * 3, mode=mode)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert read_and_count_torn(path) == ([ROLLOUT] * (2 if mode == "a" else 1), 0)


def read_and_count_torn(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rollouts = list(read_rollouts(path))
    assert all("was cut off" in str(warning.message) for warning in caught)
    return rollouts, len(caught)


@pytest.mark.parametrize("restart", ["appends", "is concatenated", "is killed too"])
@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_a_writer_killed_at_any_byte_loses_no_whole_rollout(tmp_path, monkeypatch, name, restart):
    monkeypatch.setattr(torn, "_CHUNK", 37)  # so that headers straddle the reads
    monkeypatch.setattr(gzip, "time", types.SimpleNamespace(time=lambda: 1_800_000_000))  # the same bytes
    first = dataclasses.replace(ROLLOUT, extra={"done": False, "small": -1.5e-9, "note": '"😀\\'})
    later = dataclasses.replace(ROLLOUT, token_ids=[8, 9])
    write_rollouts(path := tmp_path / name, [first])
    one = path.read_bytes()
    write_rollouts(path, [later], mode="w")
    last = path.read_bytes()
    for before in (0, 1):
        for cut in range(1, len(one)):
            path.write_bytes(one * before + one[:cut])
            rollouts, reported = read_and_count_torn(path)
            # A rollout that lacks only its newline or its checksum is whole.
            assert (rollouts, reported) in (([first] * before, 1), ([first] * (before + 1), 0)), cut
            if restart == "is killed too":
                write_rollouts(path, [later], mode="a")
                os.truncate(path, path.stat().st_size - len(last) + 1 + cut % 13)
            if restart == "is concatenated":
                path.write_bytes(path.read_bytes() + last)
            else:
                write_rollouts(path, [later], mode="a")
            after, now_reported = read_and_count_torn(path)
            assert after == [*rollouts, later], cut
            assert reported <= now_reported <= reported + (restart == "is killed too"), cut


def test_the_checker_notes_a_torn_rollout(path):
    write_rollouts(path, [ROLLOUT] * 2)
    path.write_bytes(path.read_bytes()[:-9])
    write_rollouts(path, [ROLLOUT], mode="a")
    file = open_file(str(path))
    assert [line for line, _ in file.rollouts] == [1, 3]
    assert [("cut off" in note, count) for note, count in file.notes.items()] == [(True, 1)]


def test_other_damage_is_not_taken_for_a_torn_rollout(path):
    write_rollouts(path, [ROLLOUT] * 3)
    text = path.read_bytes()
    for data, cause in [
        (text.replace(b"[2,3]", b"[2 3]"), "Not valid JSON"),
        *((text.replace(b"}\n", end), "Not valid JSON") for end in (b",}\n", b"},\n", b"}.\n", b"]\n")),
        (gzip.compress(text)[:-10], "damaged or cut off"),  # a bad copy, which may lack any number of lines
        (gzip.compress(text)[:-8] + bytes(8), "damaged or cut off"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=cause):
            list(read_rollouts(path))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_old_file_stays_until_the_new_one_is_whole(path, error):
    write_rollouts(path, [ROLLOUT] * 3)
    path.chmod(0o640)
    (link := path.with_name("link.jsonl")).symlink_to(path)
    old = path.read_bytes()

    def interrupted():
        yield ROLLOUT
        assert path.read_bytes() == old  # as a kill would leave it
        raise error

    with pytest.raises(error), pytest.warns(UserWarning, match=r"is unchanged\. .* in .*\.partial"):
        write_rollouts(link, interrupted(), mode="w")
    (partial,) = path.parent.glob("*.partial")
    assert (path.read_bytes(), list(read_rollouts(partial))) == (old, [ROLLOUT])
    partial.unlink()

    write_rollouts(link, [ROLLOUT], mode="w")
    assert (list(read_rollouts(path)), path.stat().st_mode & 0o777) == ([ROLLOUT], 0o640)
    assert link.is_symlink() and sorted(path.parent.iterdir()) == [link, path]


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_adding_follows_what_the_file_holds_and_not_its_name(tmp_path, name, pack):
    write_rollouts(tmp_path / "line", [ROLLOUT])
    line = (tmp_path / "line").read_text().rstrip()
    (path := tmp_path / name).write_bytes(pack(line.encode("utf-8-sig")))
    write_rollouts(path, [ROLLOUT], mode="a")
    assert read_and_count_torn(path) == ([ROLLOUT] * 2, 0)
    for other in (line.encode("utf-16"), line.encode("utf-16-le"), b"PK\x03\x04"):
        path.write_bytes(data := pack(other))
        with pytest.raises(ValueError, match="would corrupt it"):
            write_rollouts(path, [ROLLOUT], mode="a")
        assert path.read_bytes() == data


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
