"""Our requests and our readers, against SGLang's own routes."""

import pytest
import urllib3

from nemo_logprobs.rollouts import LogprobRequest, from_openai, from_sglang

PROMPT = [504, 3163, 314]


def post(server, route, body):
    reply = urllib3.request("POST", server.url + route, json=body, timeout=300, retries=False)
    assert reply.status == 200, reply.data
    return reply.json()


def test_a_rollout_says_what_produced_it(server):
    chat = [{"role": "user", "content": "Name a river."}]
    (rollout,) = server.client.generate([chat], max_tokens=2)
    origin = rollout.engine_kind, rollout.engine_version, rollout.dtype, rollout.logprobs_mode
    assert origin == ("sglang", "1.0.1", "float32", "processed_logprobs")
    assert rollout.model == "HuggingFaceTB/SmolLM2-135M-Instruct"  # and not the served name
    assert rollout.prompt_token_ids[-4:] == [1, 520, 9531, 198]  # <|im_start|>assistant\n


def test_listed_tokens_scores_and_stops(server):
    client, asked = server.client, LogprobRequest(top=3, prompt=True)
    greedy, short = client.generate([PROMPT, PROMPT[:1]], temperature=0, max_tokens=3, logprobs=asked)
    assert [listed[0].token_id for listed in greedy.top_logprobs] == greedy.token_ids
    assert [len(listed) for listed in greedy.prompt_top_logprobs] == [0, 3, 3]
    assert short.prompt_logprobs == [None]
    (scored,) = client.score([greedy], logprobs=LogprobRequest(token_ids=greedy.token_ids[:1]))
    assert scored.logprobs == pytest.approx(greedy.logprobs, abs=1e-4)
    assert scored.top_logprobs[0][0].logprob == scored.logprobs[0]
    (stopped,) = client.generate([PROMPT], temperature=0, stop=greedy.text.split()[1])
    assert (stopped.finish_reason, stopped.token_ids) == ("stop", greedy.token_ids[:2])


def test_what_it_would_ignore_or_refuse_is_an_error(server):
    for name, value in (("bad_words", "no"), ("allowed_token_ids", [5])):
        with pytest.raises(ValueError, match=f"does not take {name}"):
            server.client.generate([PROMPT], **{name: value})
    with pytest.raises(ValueError, match=r"answered 400.*repetition_penalty must be in"):
        server.client.generate([PROMPT], repetition_penalty=2.5)
    with pytest.raises(ValueError, match=r"answered 400.*grammar"):  # read, though this server has none
        server.client.generate([PROMPT], json_schema={"type": "integer"})


def test_every_layout_of_its_kept_sets_reads_alike(server):
    params = {"top_k": 4, "max_new_tokens": 2, "sampling_seed": 1}
    body = {
        "input_ids": PROMPT,
        "sampling_params": params,
        "return_logprob": True,
        "return_sampling_mask": True,
    }
    plain = from_sglang(post(server, "/generate", body), request=body)
    assert plain.sampling_params == {"top_k": 4, "max_tokens": 2, "sampling_seed": 1}
    assert list(map(len, plain.sampling_mask)) == [4, 4]
    flat, support = {"return_flat_raw_sampling_mask": True}, {"sampling_logprobs_mode": "support"}
    for layout in (support, flat, flat | support | {"return_flat_raw_sampling_mask_b64": True}):
        other = from_sglang(post(server, "/generate", body | layout), request=body)
        assert (other.token_ids, other.sampling_mask) == (plain.token_ids, plain.sampling_mask)
        assert other.sampling_mask_logprobs == pytest.approx(plain.sampling_mask_logprobs, abs=1e-4)


def test_its_openai_routes_are_known_as_its_own(server):
    body = {"model": "policy", "max_tokens": 2, "top_k": 4, "return_token_ids": True}
    (text,) = from_openai(post(server, "/v1/completions", body | {"prompt": PROMPT, "logprobs": 1}))
    body |= {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    body |= {"return_sampling_mask": True, "return_meta_info": True}
    (chat,) = from_openai(post(server, "/v1/chat/completions", body))
    assert (text.engine_kind, text.prompt_token_ids, len(text.logprobs)) == ("sglang", PROMPT, 2)
    assert chat.engine_kind == "sglang"
    assert [token in kept for token, kept in zip(chat.token_ids, chat.sampling_mask, strict=True)] == [
        True
    ] * 2
