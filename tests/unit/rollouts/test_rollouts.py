"""The reader takes a file as people save it, or says on which line it cannot."""

import gzip
import json

import pytest

from nemo_logprobs.rollouts import reader
from nemo_logprobs.rollouts.reader import numbered
from nemo_logprobs.rollouts.record import Rollout

RECORD = {
    "prompt_token_ids": [1, 2],
    "token_ids": [3, 4],
    "logprobs": [-0.5, -1.25],
    "sampling_params": {"temperature": 0.7, "top_k": 20},
    "dtype": "bfloat16",
    "engine_kind": "v0",
}
ROLLOUT = Rollout(**RECORD, loss_mask=[True, True])
LINE = json.dumps(RECORD)
TWO = f"{LINE}\n{LINE}\n"


@pytest.fixture(params=[reader._CHUNK, 7], ids=["whole", "in pieces"])
def read(tmp_path, monkeypatch, request):
    monkeypatch.setattr(reader, "_CHUNK", request.param)

    def read(data):
        path = tmp_path / "rollouts.jsonl"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(numbered(path))

    return read


def changed(**changes):
    return json.dumps(RECORD | changes)


CONTAINERS = {
    "plain": (TWO, [1, 2]),
    "no final newline": (TWO.rstrip(), [1, 2]),
    "CRLF": (TWO.replace("\n", "\r\n"), [1, 2]),
    "blank lines": (f"\n{LINE}\n \t\n{LINE}\n\n", [2, 4]),
    "two files with BOMs, joined": (f"\ufeff{LINE}\n" * 2, [1, 2]),
    "UTF-16": (TWO.encode("utf-16"), [1, 2]),
    "gzip": (gzip.compress(TWO.encode("utf-8-sig")), [1, 2]),
    "array on one line": (f"[{LINE},{LINE}]", [1, 1]),
    "array": (f"\n[\n{LINE},\n\n{LINE}\n]\n", [3, 5]),
    "indented objects": ((json.dumps(RECORD, indent=2) + "\n") * 2, [1, 21]),
}


@pytest.mark.parametrize(("data", "lines"), CONTAINERS.values(), ids=CONTAINERS)
def test_containers(read, data, lines):
    assert read(data) == [(line, ROLLOUT) for line in lines]


def test_spellings(read):
    record = {
        "promptTokenIds": ["1", 2.0],
        "TOKEN_IDS": [3, " 4 "],
        "log_probs": ["-0.5", "-1.25e0"],
        "Sampling Params": {"Temperature": "0.7", "top-k": "20", "top_p": None},
        "dtype": "torch.BFloat16",
        "engine_kind": " V0",
        "loss_mask": [True, "1"],
        "model": "",
        "format_version": "1",
    }
    assert read(json.dumps(record)) == [(1, ROLLOUT)]


@pytest.mark.parametrize("absent", [None, float("nan"), float("-inf"), -9999, "NaN", "-9999.0"])
def test_a_missing_logprob_is_not_a_number(read, absent):
    ((_, rollout),) = read(changed(logprobs=[absent, 0]))
    assert rollout.logprobs == [None, 0.0]


@pytest.mark.parametrize("reason", ["STOP", {"type": "stop", "matched": 2}])
def test_settings_that_leave_the_distribution_alone(read, reason):
    ((_, rollout),) = read(
        changed(sampling_params={"max_tokens": "16", "seed": 2**63 + 1}, finish_reason=reason)
    )
    assert (rollout.sampling_params, rollout.finish_reason) == ({"max_tokens": 16, "seed": 2**63 + 1}, "stop")


def test_unknown_keys_are_allowed_and_remembered(read):
    ((_, rollout),) = read(changed(Note="TEXT").encode().replace(b"TEXT", b"caf\xe9"))
    assert rollout.extra == {"Note": "caf\ufffd"}


BAD_LINES = [
    (LINE[:-20], "Not valid JSON"),
    (LINE + " x", "Not valid JSON"),
    ("7", "A rollout is 7. It must be a JSON object"),
    ('{"a":' * 100_000, "nested too deeply"),
    (changed(note=json.loads("[" * 101 + "]" * 101)), "may be 100 levels deep"),
    (changed(token_ids=None), "There is no token_ids"),
    (changed(token_ids=[3, 4, 5]), "token_ids has 3 entries but logprobs has 2"),
    (changed(loss_mask=[1]), "token_ids has 2 entries but loss_mask has 1"),
    (changed(loss_mask=[1, 0.5]), "loss_mask[1] is 0.5"),
    (changed(prompt_token_ids=[]), "at least one token"),
    (changed(token_ids="3 4"), "It must be a list"),
    *[(changed(token_ids=[3, bad]), "token_ids[1] is") for bad in (-100, 1.5, True, None, "x", 10**400)],
    *[(changed(logprobs=[bad, 0]), "logprobs[0] is") for bad in ({"3": -0.2}, "-0,5", False, float("inf"))],
    (changed(sampling_params={"top_p": 0}), "top_p is 0. It must be a number in (0, 1]"),
    (changed(sampling_params={"top_k": 2.5}), "top_k is 2.5"),
    (changed(sampling_params={"temperature": float("nan")}), "temperature is nan"),
    (changed(sampling_params={"top_p": 0.9, "topP": 0.8}), "'top_p' is given twice"),
    (LINE[:-1] + ', "dtype": "float32"}', "'dtype' is given twice"),
    (changed(dtype="int8"), "one of float32, bfloat16, float16"),
    (changed(engine_version="latest"), "such as '0.9.2'"),
    (changed(format_version=2), "needs a later nemo-logprobs"),
]


@pytest.mark.parametrize(("line", "cause"), BAD_LINES, ids=[cause for _, cause in BAD_LINES])
@pytest.mark.parametrize("template", ["{0}\n\n{1}\n{0}\n", "[\n{0},\n{1}]"], ids=["lines", "array"])
def test_an_error_names_the_file_the_line_and_the_cause(read, template, line, cause):
    with pytest.raises(ValueError, match=r"rollouts\.jsonl, line 3: ") as caught:
        read(template.format(LINE, line))
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(f"[{LINE},\n", "no closing bracket"), (gzip.compress(TWO.encode())[:-12], "damaged or cut off")],
    ids=["array", "gzip"],
)
def test_a_file_that_is_cut_off_is_not_taken_for_a_shorter_one(read, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(data)


BOMBS = {
    "a line": ('{"a":[', "[],", "decompress the file first"),
    "an item": ("[[", "[],", "decompress the file first"),
    "numbers": ('{"token_ids":[', "0,", "decompress the file first"),
    "empty arrays": ("", "[]", "empty arrays in a row"),
    "blank lines": ("", "\n", "blank lines"),
}


@pytest.mark.parametrize(("start", "unit", "cause"), BOMBS.values(), ids=BOMBS)
def test_a_small_file_that_expands_without_end_is_refused_early(tmp_path, monkeypatch, start, unit, cause):
    monkeypatch.setattr(reader, "ALWAYS_ALLOWED", 2**10)
    member = gzip.compress(unit.encode() * 2**18)  # the error comes before the damaged end
    (path := tmp_path / "bomb.gz").write_bytes(gzip.compress(start.encode()) + member * 10 + b"never read")
    with pytest.raises(ValueError, match=cause):
        list(numbered(path))


@pytest.mark.parametrize("template", ["{}", "[{}]"])
def test_the_limits_on_lists_and_their_depth(read, monkeypatch, template):
    deepest = changed(note=json.loads("[" * 100 + "]" * 100))
    assert len(read(template.format(deepest))) == 1
    monkeypatch.setattr(reader, "MAX_LISTS", 100)
    monkeypatch.setattr(reader, "_CHUNK", 7)
    with pytest.raises(ValueError, match="Over 100 lists and objects"):
        read(template.format(deepest))


def test_an_array_is_never_held_whole(read, monkeypatch):
    monkeypatch.setattr(reader, "MAX_CHARACTERS", 2 * len(LINE))
    monkeypatch.setattr(reader, "_CHUNK", 50)
    assert len(read(json.dumps([RECORD] * 20))) == 20
    with pytest.raises(ValueError, match=r"line 2: Over \d+ characters"):
        read(f"[{LINE},\n{changed(text='long' * len(LINE))}]")


def test_a_chunk_may_end_anywhere_in_an_array(tmp_path, monkeypatch):
    text = 'a long text, with "quotes", \\"escapes\\\\" and \u00e9 before its last backslash \\'
    (path := tmp_path / "array.json").write_text(f"[{changed(text=text, score=-1e999)}]")
    for size in range(1, path.stat().st_size):
        monkeypatch.setattr(reader, "_CHUNK", size)
        assert [rollout.text for _, rollout in numbered(path)] == [text]


def test_the_size_limit_is_on_a_line_not_on_the_file(read, monkeypatch):
    monkeypatch.setattr(reader, "MAX_CHARACTERS", len(LINE) + 1)
    assert len(read(TWO)) == 2
    with pytest.raises(ValueError, match=r"line 3: Over \d+ characters"):
        read(TWO + changed(text="longer"))
