"""Every format gives back what it was given, and real replies parse. vLLM's objects are in tests/vllm."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion
from rollouts_strategies import SEEDED, samples

from nemo_logprobs.rollouts import (
    Logprob,
    Rollout,
    from_openai,
    from_sglang,
    from_vllm,
    join_turns,
    read_rollouts,
    to_openai,
    to_sglang,
    to_tensordict,
    to_tensors,
    write_rollouts,
)


def saved(route):
    """A reply of vLLM 0.35.0's server, sampled at T=0.7, k=3, p=0.9."""
    return json.loads((Path(__file__).parents[2] / f"data/server_{route}.json").read_text())


def wire(value):
    return json.loads(json.dumps(value, allow_nan=False))


@SEEDED
@given(samples(), st.sampled_from(["out.jsonl", "out.jsonl.gz"]))
def test_the_file_round_trips(tmp_path_factory, rollouts, name):
    rollouts = [
        dataclasses.replace(r, trainer_logprobs=r.logprobs[::-1], extra={"step": 3}) for r in rollouts
    ]
    path = tmp_path_factory.getbasetemp() / name
    assert write_rollouts(path, rollouts, mode="w") == len(rollouts)
    assert list(read_rollouts(path)) == rollouts


@SEEDED
@given(samples())
def test_chat_round_trips_through_the_official_client(rollouts):
    assert (
        from_openai(ChatCompletion.model_validate(wire(to_openai(rollouts, chat=True)), strict=True))
        == rollouts
    )


@SEEDED
@given(samples(ranks=False, texts=False))
def test_completions_round_trip_through_the_official_client(rollouts):
    assert from_openai(Completion.model_validate(wire(to_openai(rollouts)), strict=True)) == rollouts


@SEEDED
@given(samples(ranks=False))
def test_completions_with_texts_lose_only_the_listed_ids(rollouts):
    for back, rollout in zip(from_openai(wire(to_openai(rollouts))), rollouts, strict=True):
        assert dataclasses.replace(back, top_logprobs=rollout.top_logprobs) == rollout
        values = [[[entry.logprob for entry in listed] for listed in r.top_logprobs] for r in (back, rollout)]
        assert values[0] == values[1]


@SEEDED
@given(samples(ranks=False), st.booleans())
def test_sglang_round_trips(rollouts, patched):
    for rollout in rollouts:
        kind = "slime" if patched and rollout.sampling_mask is not None else "sglang"
        rollout = dataclasses.replace(rollout, engine_kind=kind)
        assert from_sglang(wire(to_sglang(rollout))) == rollout


def test_slimes_reply_and_its_request():
    body = {"input_ids": [1], "sampling_params": {"top_p": 0.6, "max_new_tokens": 2, "stop": None}}
    meta = {"output_token_logprobs": [[-0.5, 10, None], [0.0, 20, None]]}
    meta |= {"top_p_token_ids": "CgAAAAsAAAAUAAAA", "top_p_token_offsets": "AAAAAAIAAAADAAAA"}
    rollout = from_sglang({"meta_info": meta}, request=body)
    assert (rollout.engine_kind, rollout.sampling_mask) == ("slime", [[10, 11], [20]])
    assert (rollout.prompt_token_ids, rollout.sampling_params) == ([1], {"top_p": 0.6, "max_tokens": 2})
    for changes, request, cause in (
        ({"top_p_token_offsets": [0, 3]}, body, "2 entries but sampling_mask has 1"),
        ({"top_p_token_ids": "not base64"}, body, "can't be read"),
        ({"output_top_logprobs_val_flat": [0.0]}, body, "flat arrays"),
        ({}, body | {"input_ids": [[1], [2]]}, "for a batch"),
        ({}, body["sampling_params"], "the whole body"),
    ):
        with pytest.raises(ValueError, match=cause):
            from_sglang({"meta_info": meta | changes}, request=request)


def test_the_saved_replies():
    (chat,), (text,) = from_openai(saved("chat")), from_openai(saved("completions"))
    (ids,) = from_openai(saved("generate"), prompt_token_ids=text.prompt_token_ids)
    assert (len(chat.prompt_token_ids), "".join(chat.decoded_tokens)) == (33, chat.text)
    assert chat.logprobs[4] == -2.695697784423828  # the sampled token's, and not the likeliest's
    assert [entry.decoded_token for entry in chat.top_logprobs[4][:2]] == [" here", " a"]
    assert [entry.logprob for entry in chat.top_logprobs[0]] == [0, None, None, None, None]
    assert (text.prompt_logprobs[0], text.prompt_ranks) == (None, [None, 36642, 3])
    assert (ids.token_ids, ids.logprobs) == (text.token_ids, text.logprobs)
    assert (ids.ranks[:3], ids.sampling_mask[1]) == ([1, 2, 1], [253, 284, 617])
    assert ids.cumulative_logprob == pytest.approx(-5.57493, abs=1e-5)
    assert Completion.model_validate(wire(to_openai([text, chat]))).choices[1].text == chat.text
    with pytest.raises(ValueError, match="Pass prompt_token_ids"):
        from_openai(saved("generate"))


@pytest.mark.parametrize("absent", [-9999.0, None, float("-inf")])
def test_a_missing_logprob_stays_missing(absent):
    reply = saved("completions")
    reply["choices"][0]["logprobs"]["token_logprobs"][1] = absent
    (rollout,) = from_openai(reply)
    assert (rollout.logprobs[1], rollout.cumulative_logprob) == (None, None)
    assert to_tensors([rollout])["response_logprobs"][0].isnan().tolist() == [False, True] + [False] * 6


def test_tied_tokens_share_the_best_rank():
    listed = {3: (-0.2, 1), 4: (-2.0, 2), 6: (-2.0, 3)}  # as V1 ranks them
    entries = {id_: {"logprob": logprob, "rank": rank} for id_, (logprob, rank) in listed.items()}
    sample = SimpleNamespace(token_ids=(6,), logprobs=[entries], text="", finish_reason="stop")
    (rollout,) = from_vllm(SimpleNamespace(prompt_token_ids=[1], prompt_logprobs=None, outputs=[sample]))
    assert (rollout.logprobs, rollout.ranks) == ([-2.0], [2])
    assert [entry.rank for entry in rollout.top_logprobs[0]] == [1, 2, 2]


def test_sglang_with_chosen_ids_and_the_end_of_a_prompt():
    meta = {"prompt_tokens": 3, "input_token_logprobs": [(None, 2, None), (-4.0, 3, None)]}
    meta |= {"output_token_logprobs": [(-2.0, 6, "b")], "output_top_logprobs": [[(-0.2, 3, "a")]]}
    reply = {"meta_info": meta | {"output_token_ids_logprobs": [[(-0.2, 3, "a"), (-5.0, 9, "c")]]}}
    rollout = from_sglang(reply, prompt_token_ids=[1, 2, 3])
    assert (rollout.prompt_logprobs, rollout.logprobs) == ([None, None, -4.0], [-2.0])
    assert rollout.top_logprobs == [[Logprob(3, -0.2, None, "a"), Logprob(9, -5.0, None, "c")]]
    for prompt, cause in ((None, "Pass prompt_token_ids"), ([1, 2, 4], "not the end of")):
        with pytest.raises(ValueError, match=cause):
            from_sglang(reply, prompt_token_ids=prompt)


FIRST = Rollout(prompt_token_ids=[0, 5], token_ids=[0], logprobs=[-1.0], text="a")
SECOND = Rollout(prompt_token_ids=[0, 5, 0, 7], token_ids=[8], logprobs=[-2.0], finish_reason="length")
OTHER = Rollout(prompt_token_ids=[0], token_ids=[9], logprobs=[-3.0], text="b")


def test_what_a_format_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="holds one prompt"):
        to_openai([FIRST, OTHER], chat=True)
    with pytest.raises(ValueError, match="finish_reason is 'abort'"):
        to_openai([dataclasses.replace(FIRST, finish_reason="abort")])
    with pytest.raises(ValueError, match="needs an id"):
        to_sglang(from_openai(saved("chat"))[0])


def test_masks_come_from_lengths_and_turns_though_the_pad_id_is_a_token():
    batch = to_tensors([join_turns([FIRST, SECOND]), OTHER], pad_token_id=0)
    assert batch["input_ids"].tolist() == [[0, 5, 0, 7, 8], [0, 0, 9, 0, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]]
    assert batch["assistant_mask"].tolist() == [[0, 0, 1, 0, 1], [0, 0, 1, 0, 0]]
    assert batch["logprobs"].tolist() == [[0, 0, -1, 0, -2], [0, 0, -3, 0, 0]]
    assert join_turns([FIRST, SECOND]).finish_reason == "length"
    with pytest.raises(ValueError, match="Turn 1's prompt does not begin"):
        join_turns([OTHER, SECOND])
    with pytest.raises(ValueError, match="other settings"):
        join_turns([FIRST, dataclasses.replace(SECOND, sampling_params={"top_p": 0.5})])


@SEEDED
@given(samples(), samples(), st.integers(0, 3))
def test_ragged_rows_are_the_padded_ones_without_their_padding(some, others, pad):
    padded, ragged = (to_tensors(some + others, pad_token_id=pad, ragged=ragged) for ragged in (False, True))
    for row, (rollout, present) in enumerate(zip(some + others, padded["attention_mask"], strict=True)):
        assert ragged["input_ids"][row].tolist() == rollout.prompt_token_ids + rollout.token_ids
        assert (padded["input_ids"][row, ~present] == pad).all()
        for key in ("input_ids", "assistant_mask", "logprobs"):
            torch.testing.assert_close(
                padded[key][row, present], ragged[key][row], rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.parametrize("ragged", [False, True])
def test_tensordict_has_torchrls_keys(ragged):
    unscored = to_tensordict([FIRST], ragged=ragged)[0]["log_probs"]
    assert (unscored["full"].nan_to_num(7).tolist(), unscored.get("prompt")) == ([7, 7, -1], None)
    scored = [
        dataclasses.replace(r, prompt_logprobs=[None, -4.0][: len(r.prompt_token_ids)])
        for r in (FIRST, OTHER)
    ]
    out, pad = to_tensordict(scored, pad_token_id=1, ragged=ragged), [] if ragged else [0]
    assert (out.batch_size, out[1]["text", "response"], out[1]["tokens", "padded"]) == ((2,), "b", not ragged)
    assert out[1]["tokens", "full"].tolist() == [1] * len(pad) + [0, 9]
    assert out[1]["masks", "all_attention_mask"].tolist() == [*pad, 1, 1]
    assert out[1]["masks", "all_assistant_mask"].tolist() == [*pad, 0, 1]
    assert [out[0]["log_probs", key].tolist() for key in ("prompt", "response", "full")] == [
        [0, -4],
        [-1],
        [0, -4, -1],
    ]
