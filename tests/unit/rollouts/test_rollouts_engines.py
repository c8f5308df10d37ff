"""The engines' shared behaviour, on transformers with a tiny model, and the `record` command."""

import dataclasses
import gzip
import json
import os

import pytest
import rollouts_checkpoint
import torch
from rollouts_checkpoint import CONTEXT, END, VOCAB

from nemo_logprobs import cli
from nemo_logprobs.rollouts import LogprobRequest, TransformersEngine, VLLMEngine, read_rollouts
from nemo_logprobs.rollouts.engines import vllm
from nemo_logprobs.rollouts.prompts import BUILT_IN, read_prompts

CHAT = [{"role": "user", "content": "Hi"}]
PROMPTS = ["A longer prompt", CHAT, [7]]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return rollouts_checkpoint.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def sampler(checkpoint):
    with TransformersEngine(checkpoint, device="cpu") as sampler:
        yield sampler


@pytest.fixture(scope="module")
def model(checkpoint):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)


def raw(model, rollout):
    """The model's logprobs for each token but the first, from one unpadded pass."""
    return model(torch.tensor([rollout.prompt_token_ids + rollout.token_ids])).logits[0, :-1].log_softmax(-1)


def of_completion(table, rollout):
    rows = table[len(table) - len(rollout.token_ids) :]
    return pytest.approx(rows[range(len(rows)), rollout.token_ids].tolist(), abs=1e-4)


def test_prompts_of_each_form_with_a_count_each_in_batches(sampler, model):
    calls = []
    rollouts = sampler.generate(
        PROMPTS, n=[2, 1, 2], max_tokens=8, seed=0, batch_size=3, progress=lambda *call: calls.append(call)
    )
    texts = [sampler._tokenizer.decode(rollout.prompt_token_ids) for rollout in rollouts]
    assert texts == ["A longer prompt", "A longer prompt", "<user>Hi<assistant>", "(", "("]
    assert calls == [(3, 5), (5, 5)]
    assert rollouts[0].token_ids != rollouts[1].token_ids
    for rollout in rollouts:  # and so none of the checkpoint's defaults took part
        assert rollout.logprobs == of_completion(raw(model, rollout), rollout)
    assert sampler.generate([]) == sampler.generate(PROMPTS, n=[0, 0, 0]) == []


def test_a_seed_fixes_the_samples_whatever_the_batch(sampler):
    def tokens(**arguments):
        return [rollout.token_ids for rollout in sampler.generate(PROMPTS, max_tokens=8, **arguments)]

    state = torch.get_rng_state()
    assert tokens(seed=1) == tokens(seed=1, batch_size=1) != tokens(seed=2)
    assert tokens() != tokens()
    assert torch.equal(state, torch.get_rng_state())


def test_the_logprobs_are_those_of_transformers_own_sampling(sampler, model):
    settings = {"temperature": 1.4, "top_k": 30, "top_p": 0.9, "min_p": 0.03, "repetition_penalty": 1.5}
    request = LogprobRequest(top=VOCAB)
    for rollout in sampler.generate(
        PROMPTS, max_new_tokens=3, min_new_tokens=3, logprobs=request, **settings
    ):
        ids = torch.tensor([rollout.prompt_token_ids + rollout.token_ids[:2]])
        options = {"max_new_tokens": 1, "min_new_tokens": 1, "suppress_tokens": [END], **settings}
        (scores,) = model.generate(ids, output_scores=True, return_dict_in_generate=True, **options).scores
        expected = {id_: x for id_, x in enumerate(scores[0].log_softmax(-1).tolist()) if x > -torch.inf}
        listed = {
            entry.token_id: entry.logprob for entry in rollout.top_logprobs[2] if entry.logprob is not None
        }
        assert listed == pytest.approx(expected, abs=1e-4)


def test_greedy_and_raw_logprobs_are_the_models(checkpoint, sampler, model):
    (greedy,) = sampler.generate([CHAT], do_sample=False, top_k=2, max_tokens=5)
    assert greedy.ranks == [1] * 5
    assert greedy.logprobs == of_completion(raw(model, greedy), greedy)
    (drawn,) = TransformersEngine(model, logprobs_mode="raw_logprobs").generate([[7]], top_k=2, temperature=3)
    assert (drawn.logprobs_mode, set(drawn.ranks), drawn.text) == ("raw_logprobs", {1, 2}, None)
    assert drawn.logprobs == of_completion(raw(model, drawn), drawn)


def test_listed_tokens_and_the_prompts_logprobs(sampler, model):
    (rollout,) = sampler.generate(["abc"], max_tokens=6, seed=3, logprobs=LogprobRequest(top=2, prompt=True))
    table = raw(model, rollout)
    assert rollout.prompt_logprobs[0] is None
    assert rollout.prompt_logprobs[1:] == pytest.approx(table[[0, 1], rollout.prompt_token_ids[1:]].tolist())
    assert max(rollout.ranks) > 2
    for row, token, rank, listed in zip(
        table[2:], rollout.token_ids, rollout.ranks, rollout.top_logprobs, strict=True
    ):
        assert rank == 1 + (row > row[token]).sum()
        assert [entry.token_id for entry in listed] == row.topk(2).indices.tolist() + [token] * (rank > 2)
    (chosen,) = sampler.generate(["abc"], max_tokens=1, top_k=1, logprobs=LogprobRequest(token_ids=[END]))
    assert [entry[:3] for entry in chosen.top_logprobs[0]] == [(chosen.token_ids[0], 0, 1), (END, None, None)]


def test_stops(sampler):
    def sample(**arguments):
        return sampler.generate(["abc"], max_tokens=40, seed=0, **arguments)[0]

    free = sample()
    at = next(at for at in range(3, 39) if "".join(free.decoded_tokens[at : at + 2]).isascii())
    stop = "".join(free.decoded_tokens[at : at + 2])
    stopped = sample(stop_strings=stop)
    assert (free.finish_reason, stopped.finish_reason) == ("length", "stop")
    assert (stopped.token_ids, stopped.text) == (free.token_ids[: at + 2], free.text.partition(stop)[0])
    assert stopped.sampling_params["stop"] == [stop]
    assert sample(stop_token_ids=free.token_ids[:1]).token_ids == free.token_ids[:1]
    assert free.token_ids[0] not in sample(stop_token_ids=free.token_ids[:1], min_tokens=9).token_ids[:9]


def test_the_end_of_text_ends_one_row_and_not_its_batch(sampler):
    arguments = {"n": 16, "temperature": 100, "max_tokens": 60, "seed": 0}
    ended, ignored = (sampler.generate([[7]], ignore_eos=ignore, **arguments) for ignore in (False, True))
    assert {rollout.finish_reason for rollout in ended} == {"stop", "length"}
    for short, long in zip(ended, ignored, strict=True):
        assert short.token_ids == long.token_ids[: [*long.token_ids, END].index(END) + 1]


def test_score(sampler, model):
    (drawn,) = sampler.generate([CHAT], temperature=0.5, top_k=3, max_tokens=3)
    drawn = dataclasses.replace(drawn, loss_mask=[True, False, True])
    text, chat, again = sampler.score(["abcd", CHAT, drawn], logprobs=LogprobRequest(top=1))
    assert (len(text.prompt_token_ids), text.prompt_logprobs, text.decoded_tokens) == (1, [None], list("bcd"))
    assert "".join(chat.decoded_tokens) == "user>Hi"
    assert (again.token_ids, again.loss_mask) == (drawn.token_ids, drawn.loss_mask)
    for scored in (text, chat, again):
        assert (scored.logprobs_mode, scored.sampling_params) == ("raw_logprobs", {})
        assert scored.logprobs == of_completion(raw(model, scored), scored)


def test_a_rollout_that_fills_the_context_can_be_scored(sampler):
    assert len(sampler.score([[7] * CONTEXT])[0].logprobs) == CONTEXT - 1
    with pytest.raises(ValueError, match=rf"holds {CONTEXT}\. Shorten it\."):
        sampler.score([[7] * (CONTEXT + 1)])


def test_a_borrowed_model_samples_without_dropout_and_is_left_as_it_was(model):
    config = model.generation_config
    model.train().lm_head.eval()
    with TransformersEngine(model) as borrower:
        (rollout,) = borrower.generate([[7, 8, 9]], max_tokens=4)
    assert (model.training, model.lm_head.training, model.generation_config) == (True, False, config)
    assert rollout.logprobs == of_completion(raw(model.eval(), rollout), rollout)
    with pytest.raises(ValueError, match="is closed"):
        borrower.generate([[7]])


REFUSALS = [
    ({"max_tokens": 4, "max_new_tokens": 5}, "max_tokens is 4, but max_new_tokens is 5"),
    ({"n": 2, "num_return_sequences": 3}, "n is 2, but num_return_sequences is 3"),
    ({"do_sample": False, "temperature": 0.7}, "do_sample is False, but temperature is 0.7"),
    ({"do_sample": True, "temperature": 0}, "do_sample is True"),
    ({"temprature": 1}, "Expected temperature."),
    ({"top_p": 1.5}, "top_p is 1.5"),
    ({"n": 0}, "n is 0"),
    ({"n": [1, 2]}, "one for each of the 1 prompts"),
    ({"min_tokens": 9, "max_tokens": 8}, "at most max_tokens"),
    ({"batch_size": 0}, "batch_size is 0"),
    ({"stop": [""]}, "not empty"),
    ({"presence_penalty": 0.5}, "transformers does not take presence_penalty"),
    ({"json_schema": {"type": "object"}}, "transformers does not take json_schema"),
    ({"logprobs": 5}, "LogprobRequest(top=5)"),
    ({"logprobs": LogprobRequest(top=VOCAB + 1)}, f"at most {VOCAB}"),
    ({"logprobs": LogprobRequest(token_ids=[VOCAB])}, f"token_ids has the id {VOCAB}"),
    *[({"prompts": alone}, "a list of prompts") for alone in ("text", [1, 2], CHAT, None)],
    ({"prompts": ["a", ""]}, "Prompt 1 is ''"),
    ({"prompts": ["half a pair: \ud800"]}, "whole characters"),
    ({"prompts": [[1, -1]]}, "Prompt 0[1] is -1"),
    ({"prompts": [[VOCAB]]}, f"the model has {VOCAB} tokens"),
    ({"prompts": [[{"text": "Hi"}]]}, "a role and content"),
    (
        {"prompts": ["a", "a" * 70], "batch_size": 1},
        f"70 tokens, and 64 may follow, but the context holds {CONTEXT}",
    ),
]


@pytest.mark.parametrize(("arguments", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_a_bad_call_is_refused_before_anything_is_sampled(sampler, arguments, cause):
    with pytest.raises(ValueError) as caught:
        sampler.generate(**{"prompts": ["a"]} | arguments, progress=lambda *_: pytest.fail("it sampled"))
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    "arguments", [{"top": -1}, {"top": True}, {"prompt": 3}, {"top": 1, "token_ids": [2]}]
)
def test_a_bad_logprob_request(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        LogprobRequest(**arguments)


def test_a_chat_needs_a_template(sampler, monkeypatch):
    monkeypatch.setattr(sampler._tokenizer, "chat_template", None)
    with pytest.raises(
        ValueError, match=r"Prompt 1 \(.*'Hi'.*\) cannot be encoded: the model has no chat template"
    ):
        sampler.generate(PROMPTS)


def test_without_vllm_falling_back_is_opt_in_loud_and_recorded(checkpoint):
    with pytest.raises(ImportError, match="pip install vllm"):
        VLLMEngine(checkpoint)
    with (
        VLLMEngine(checkpoint, fallback=True) as sampler,
        pytest.warns(RuntimeWarning, match="from transformers"),
    ):
        (rollout,) = sampler.generate(["a"], max_tokens=1)
    assert rollout.engine_kind == "transformers"
    assert "vLLM is not installed" in rollout.extra["fallback"]


def test_vllm_loads_apart_from_the_trainers_process_group(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TORCHELASTIC_USE_AGENT_STORE": "True"})
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with vllm._own_process_group({}, True):
        assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
        assert os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "False"
    assert os.environ == {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    os.environ["VLLM_USE_V1"] = "0"
    with pytest.raises(ValueError, match="would wait for this group"), vllm._own_process_group({}, True):
        pass
    with vllm._own_process_group({"distributed_executor_backend": "external_launcher"}, True):
        assert os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True"


@pytest.fixture
def record(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def record(*flags, model=checkpoint):
        return cli.main(
            ["record", "--output=out.jsonl", "--max-tokens=3", *[f"--model={model}"] * bool(model), *flags]
        )

    return record


def test_record_does_not_overwrite_unasked(record, capsys):
    assert record("--engine=transformers", "--temperature=0.7", "--top-p=0.9", "--top-logprobs=2") == 0
    first = list(read_rollouts("out.jsonl"))
    assert (len(first), first[0].sampling_params["top_p"]) == (len(BUILT_IN), 0.9)
    assert len(first[0].top_logprobs[0]) >= 2
    assert record() == 2
    assert "pass --overwrite" in capsys.readouterr().err
    assert record("--overwrite", "--max-tokens=120") == 2
    assert record("--overwrite", "--prompts=out.jsonl") == 2
    assert list(read_rollouts("out.jsonl")) == first
    assert record("--overwrite", "-n3") == 0
    assert len(list(read_rollouts("out.jsonl"))) == 3 * len(first)


def test_an_interrupted_record_keeps_its_finished_lines(record, monkeypatch):
    batches, sample = [], TransformersEngine._sample

    def interrupted(*arguments):
        if len(batches) == 2:
            raise KeyboardInterrupt
        batches.append(sample(*arguments))
        return batches[-1]

    monkeypatch.setattr(TransformersEngine, "_sample", interrupted)
    assert record("--batch-size=3") == 130
    assert [r.token_ids for r in read_rollouts("out.jsonl")] == [r.token_ids for b in batches for r in b]


def test_record_takes_a_trainers_config_and_the_flags_win(record, checkpoint, tmp_path):
    generation = {"temperature": 0.5, "top_k": 7, "top_p": 0.8, "vllm_cfg": {"precision": "bfloat16"}}
    (tmp_path / "grpo.json").write_text(
        json.dumps({"policy": {"model_name": checkpoint, "generation": generation}})
    )
    (tmp_path / "prompts.txt").write_text("one\n")
    assert record("--config=grpo.json", "--prompts=prompts.txt", "--top-k=0", model=None) == 0
    (rollout,) = read_rollouts("out.jsonl")
    assert [rollout.sampling_params[name] for name in ("temperature", "top_k", "top_p")] == [0.5, -1, 0.8]
    assert (rollout.model, rollout.dtype, rollout.logprobs_mode) == (checkpoint, "bfloat16", "raw_logprobs")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--engine=vllm"], "pip install vllm"),
        (["--engine=server"], "Pass --url"),
        (["--timeout=3"], "--timeout is for --engine server"),
        (["--model=./absent"], "no such folder"),
        (["--engine-arg=max_model_len=5"], "max_model_len"),
        (["--engine-arg=device=nonsense"], "device is 'nonsense'"),
        (["--engine-arg=tokenizer=./absent"], "Cannot load the tokenizer"),
        (["--engine-kind=v0"], "the engine's is transformers"),
        (["--top-p=0"], "top_p is 0.0"),
        (["--prompts=absent.jsonl"], "absent.jsonl"),
        (["--output=absent/out.jsonl"], "cannot be written"),
    ],
)
def test_a_bad_command_writes_nothing(record, flags, cause, capsys, tmp_path):
    assert record(*flags) == 2
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_prompt_files(tmp_path):
    lines = [
        '"a"',
        '{"Prompt": "b", "answer": 4}',
        '{"prompt_token_ids": ["1", 2]}',
        json.dumps({"prompt": CHAT}),
    ]
    lines += ['{"messages": [{"Role": "User", "CONTENT": "Hi"}]}']
    (path := tmp_path / "prompts.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    assert read_prompts(path) == ["a", "b", [1, 2], CHAT, CHAT]
    (path := tmp_path / "PROMPTS.TXT").write_bytes("[é] one\r\n \r\n two".encode("utf-8-sig"))
    assert read_prompts(path) == ["[é] one", " two"]
    (path := tmp_path / "prompts.txt.gz").write_bytes(gzip.compress("scraped \ufffd".encode()))
    assert read_prompts(path) == ["scraped \ufffd"]
    (path := tmp_path / "prompts.json").write_text(json.dumps([CHAT, [1, 2], "a"]))
    assert read_prompts(path) == [CHAT, [1, 2], "a"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.txt", b"one\ncaf\xe9", "line 2: .* Save the text as UTF-8"),
        ("p.jsonl", b'{"messages": [{"role": "user", "content": "caf\xe9"}]}', "line 1: .* as UTF-8"),
        ("p.txt", gzip.compress(b"one", mtime=0)[:-9], "damaged or cut off"),
        ("prompts", b"one", "For plain text, end the file's name in .txt"),
        ("p.txt", b"\n", "has no prompts"),
        ("p.jsonl", b'"a"\n{"question": "b"}', "line 2: A prompt is .* one of prompt_token_ids, messages"),
        ("p.jsonl", b'{"prompt_token_ids": "1 2"}', "line 1: .* must be a list"),
        ("p.jsonl", b"[1, 2]", "line 1: A prompt is 1.* read as a list of prompts"),
    ],
)
def test_bad_prompt_files(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read_prompts(tmp_path / name)
