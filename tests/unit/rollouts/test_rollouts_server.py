"""The client, against a server on loopback that misbehaves on request. Other tests run real ones."""

import contextlib
import http.server
import itertools
import json
import socket
import threading
import time
from collections.abc import Iterator
from urllib.parse import quote

import pytest
import rollouts_checkpoint

from nemo_logprobs import cli
from nemo_logprobs.rollouts import LogprobRequest, ServerEngine, read_rollouts

KEY = "key/for+this-test"


def completion(body):
    """One token: the prompt's last, plus 1."""
    token = body["prompt"][-1] + 1
    logprobs = {"tokens": [f"token_id:{token}"], "token_logprobs": [-0.5]}
    return 200, {"choices": [{"index": 0, "text": "x", "finish_reason": "stop", "logprobs": logprobs}]}


def altered(**changes):
    return lambda body: (200, {"choices": [completion(body)[1]["choices"][0] | changes]})


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        self.server.seen.append((self.path, body, self.headers["Authorization"]))
        status, reply = self.server.routes.get(self.path, lambda _: (404, "Not Found"))(body)
        if status:
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.send_header("Retry-After", self.server.retry_after if status == 429 else "")
            self.end_headers()
            parts = reply if isinstance(reply, Iterator) else [reply]
            with contextlib.suppress(ConnectionError):
                for part in parts:
                    self.wfile.write((part if isinstance(part, str) else json.dumps(part)).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen, server.over = f"http://127.0.0.1:{server.server_port}", [], threading.Event()
        server.retry_after = "1"
        server.routes = {
            "/v1/models": lambda _: (
                200,
                {"data": [{"id": "policy", "root": "org/model", "max_model_len": 99}]},
            ),
            "/tokenize": lambda body: (200, {"tokens": [len(body.get("prompt") or body["messages"])]}),
            "/v1/completions": completion,
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def bodies(server):
    return [body for route, body, _ in server.seen if route == "/v1/completions"]


def test_a_request_has_token_ids_and_every_sampling_field(server):
    with ServerEngine(server.url + "/v1/") as client:
        (rollout,) = client.generate(["abc"], top_p=0.9, stop="\n", json_schema={"type": "integer"})
    (body,) = bodies(server)
    sent = {"temperature": 1, "top_k": -1, "top_p": 0.9, "min_p": 0, "repetition_penalty": 1, "stop": ["\n"]}
    sent |= {
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "min_tokens": 0,
        "max_tokens": 64,
        "seed": body["seed"],
    }
    assert body.items() >= (sent | {"prompt": [3], "model": "policy"}).items()
    assert body["response_format"]["json_schema"]["schema"] == {"type": "integer"}
    assert rollout.sampling_params == sent | {"json_schema": {"type": "integer"}}
    assert (rollout.token_ids, rollout.logprobs, rollout.model) == ([4], [-0.5], "org/model")
    assert (rollout.engine_kind, rollout.logprobs_mode, rollout.dtype) == (None, None, None)


def test_requests_run_together_and_come_back_in_order(server):
    together = threading.Barrier(4, timeout=20)
    server.routes["/v1/completions"] = lambda body: (together.wait(), completion(body))[1]
    rollouts = ServerEngine(server.url, concurrency=4, retries=0).generate([[id_] for id_ in range(12)])
    assert [rollout.token_ids for rollout in rollouts] == [[id_ + 1] for id_ in range(12)]


@pytest.mark.parametrize(
    ("version", "runner_up", "kind", "mode"),
    [
        ("0.35.0", -9999.0, "v1", "processed_logprobs"),
        ("0.35.0", -3.0, "v1", "raw_logprobs"),
        ("0.9.2", -9999.0, "v0", "processed_logprobs"),
        ("0.9.2", -3.0, "v1", "raw_logprobs"),
    ],
)
def test_vllms_engine_and_mode_are_found_out(server, version, runner_up, kind, mode):
    logprobs = {"tokens": ["token_id:2"], "token_logprobs": [0], "top_logprobs": [{"a": 0, "b": runner_up}]}
    server.routes |= {
        "/v1/models": lambda _: (200, {"data": [{"id": "policy", "owned_by": "vllm"}]}),
        "/version": lambda _: (200, {"version": version}),
        "/v1/completions": altered(logprobs=logprobs),
    }
    (rollout,) = ServerEngine(server.url).generate([[1]])
    assert (rollout.engine_kind, rollout.engine_version, rollout.logprobs_mode) == (kind, version, mode)
    logprobs["top_logprobs"][0]["a"] = 14.0
    with pytest.raises(ValueError, match="returns logits"):
        ServerEngine(server.url)


@pytest.mark.parametrize("version", ["0.9.2", "0.25.1", "0.26.0", None])
def test_what_vllms_server_would_ignore_or_clamp_is_refused(server, version):
    server.routes["/v1/models"] = lambda _: (200, {"data": [{"id": "policy", "owned_by": "vllm"}]})
    server.routes["/version"] = lambda _: (200 if version else 404, {"version": version})
    client = ServerEngine(server.url)
    outcomes = {"0.26.0": contextlib.nullcontext(), None: pytest.warns(RuntimeWarning, match="may ignore")}
    with outcomes.get(version, pytest.raises(ValueError, match="does not take bad_words")):
        client.generate([[1]], bad_words="no")
    assert ("bad_words" in bodies(server)[-1]) == (version in outcomes)
    with pytest.raises(ValueError, match="server clamps it"):
        client.generate([[1]], logit_bias={5: -101})
    with pytest.raises(ValueError, match="ignored allowed_token_ids"):
        client.generate([[1]], allowed_token_ids=[7, 8])


def as_sglang(server, lead=0.5, **info):
    """`lead` is the first listed token's over the second."""

    def generate(body):
        meta = {"prompt_tokens": min(len(body["input_ids"]), 8), "finish_reason": {"type": "stop"}}
        meta |= {"output_token_logprobs": [[-1.0, 4, None]]}
        meta |= {"output_top_logprobs": [[[-1.0, 4, None], [-1.0 - lead, 5, None]]]}
        kept = {"output_token_sampling_mask": [[4, 5]], "output_token_sampling_logprobs": [-0.5]}
        return 200, {"text": "x", "meta_info": meta | (kept if body.get("return_sampling_mask") else {})}

    cards = [{"id": "policy", "root": "policy"}, {"id": "tuned", "root": "/adapter", "parent": "policy"}]
    info = {"version": "1.0.1", "sampling_backend": "flashinfer", "sampling_mask_max_tokens": 64} | info
    server.routes |= {
        "/v1/models": lambda _: (200, {"data": [card | {"owned_by": "sglang"} for card in cards]}),
        "/get_server_info": lambda _: (200, info),
        "/generate": generate,
    }


def test_sglang_gets_its_own_request_and_gives_its_kept_sets(server):
    as_sglang(server, dtype="half")
    client = ServerEngine(server.url, model="tuned")
    (rollout,) = client.generate([[1]], top_k=64, min_tokens=1, logit_bias={3: 1})
    route, body, _ = server.seen[-1]
    assert (route, body["input_ids"], body["lora_path"]) == ("/generate", [1], "tuned")
    sent = {"min_new_tokens": 1, "max_new_tokens": 64, "logit_bias": {"3": 1}, "top_p": 1}
    assert (
        body["sampling_params"].items() >= (sent | {"sampling_seed": rollout.sampling_params["seed"]}).items()
    )
    assert (rollout.engine_kind, rollout.dtype, rollout.logprobs_mode) == (
        "sglang",
        "float16",
        "processed_logprobs",
    )
    assert (rollout.logprobs, rollout.sampling_mask, rollout.sampling_mask_logprobs) == (
        [-1],
        [[4, 5]],
        [-0.5],
    )
    assert client.generate([[1]], top_k=65)[0].sampling_mask is None  # it would refuse to return that many
    with pytest.raises(ValueError, match="cut the prompt"):
        client.generate([[1] * 9])
    as_sglang(server, lead=5000)
    assert ServerEngine(server.url, model="policy").generate([[1]])[0].logprobs_mode == "raw_logprobs"


@pytest.mark.parametrize(
    ("info", "flag", "cause"),
    [
        ({"version": "0.5.9"}, "--repetition-penalty=1.2", "does not take repetition_penalty"),
        ({"watermark_default_enabled": True}, "-n1", "runs with --watermark-default-enabled"),
        ({"speculative_algorithm": "EAGLE", "speculative_accept_threshold_acc": 0.5}, "-n1", "threshold-acc"),
        ({"preferred_sampling_params": {"top_k": 5, "regex": "a+"}}, "-n1", "adds regex to each request"),
        ({}, "--engine-kind=v1", "the engine's is sglang"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ignores the seed")
def test_what_sglang_would_ignore_or_add_is_refused(server, info, flag, cause, tmp_path, capsys):
    as_sglang(server, **info)
    assert (
        cli.main(["record", f"--url={server.url}", "--model=policy", flag, f"--output={tmp_path}/out"]) == 2
    )
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_seed_that_sglang_ignores_is_not_recorded_as_choosing_its_sampler(server):
    as_sglang(server, speculative_algorithm="EAGLE")
    with pytest.warns(RuntimeWarning, match="ignores the seed"):
        (rollout,) = ServerEngine(server.url, model="policy").generate([[1]], seed=1, top_k=5)
    assert ("sampling_seed" in rollout.sampling_params, rollout.sampling_mask) == (False, None)
    assert rollout.sampling_params["sampling_backend"] == "flashinfer"


@pytest.mark.parametrize("filters", [{"min_p": 0.1}, {"top_k": 5, "top_p": 0.9}])
def test_filters_that_old_sglangs_speculation_alters_are_refused(server, filters):
    def client(version):
        as_sglang(server, speculative_algorithm="EAGLE", version=version)
        return ServerEngine(server.url, model="policy")

    with pytest.raises(ValueError, match="decodes speculatively"):
        client("0.5.23").generate([[1]], **filters)
    assert client("0.5.23").generate([[1]], top_p=0.9)[0].token_ids == [4]
    assert client("1.0.1").generate([[1]], **filters)[0].token_ids == [4]


def test_sglang_behind_a_gateway_is_known_by_its_replies(server):
    server.routes["/v1/completions"] = altered(matched_stop=None)
    assert ServerEngine(server.url).generate([[1]])[0].engine_kind == "sglang"
    with pytest.raises(ValueError, match="does not take allowed_token_ids"):
        ServerEngine(server.url).generate([[1]], allowed_token_ids=[2])


def test_retries_are_bounded(server):
    failures = [(503, "busy"), (None, None)]  # the second hangs up
    server.routes["/v1/completions"] = lambda body: failures.pop() if failures else completion(body)
    assert ServerEngine(server.url).generate([[1]])[0].token_ids == [2]
    server.routes["/v1/completions"] = lambda _: (503, "busy")
    with pytest.raises(ConnectionError, match="answered 503, with busy"):
        ServerEngine(server.url, retries=1).generate([[1]])
    assert len(bodies(server)) == 3 + 2


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("0.5", [0.5, 0.5]),
        ("86400", [30, 30]),
        ("Fri, 01 Jan 2100 00:00:00 GMT", [30, 30]),
        *[(header, [0, 1]) for header in ("soon", "-1", "nan", "Fri, 01 Jan 99999 00:00:00 GMT")],
    ],
)
def test_the_servers_own_wait_is_kept_up_to_a_bound(server, monkeypatch, header, expected):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    server.routes["/v1/completions"], server.retry_after = lambda _: (429, "busy"), header
    with pytest.raises(ConnectionError, match="Lower the concurrency"):
        ServerEngine(server.url).generate([[1]])
    assert (waits, len(bodies(server))) == (expected, 3)


def test_a_reply_has_room_for_what_was_asked(server):
    server.routes["/v1/models"] = lambda _: (200, {"data": [{"id": "policy", "max_model_len": "unknown"}]})
    server.routes["/v1/completions"] = altered(text="x" * 5_000_000)
    assert len(ServerEngine(server.url).generate([[1]], max_tokens=4000)[0].text) == 5_000_000
    with pytest.raises(ValueError, match="more than the request can need"):
        ServerEngine(server.url).generate([[1]], max_tokens=1000)


def test_a_tokenizer_by_name_stands_in_for_the_servers(server, tmp_path):
    del server.routes["/tokenize"]
    (rollout,) = ServerEngine(server.url, tokenizer=rollouts_checkpoint.save(tmp_path)).generate(["(("])
    assert rollout.prompt_token_ids == [7, 7]


def test_a_slow_server(server, monkeypatch):
    server.routes["/v1/completions"] = lambda _: (server.over.wait(), (None, None))[1]
    with pytest.raises(TimeoutError, match=r"silent for 1 s\. Raise the timeout"):
        ServerEngine(server.url, timeout=1, retries=0).generate([[1]])
    server.routes["/v1/models"] = server.routes["/v1/completions"]
    monkeypatch.setattr("nemo_logprobs.rollouts.engines.client._SHORT_WAIT", 0.1)
    with pytest.raises(TimeoutError, match=r"models was silent for 0\.1 s\. Check the server"):
        ServerEngine(server.url, retries=0)


def test_a_server_that_is_down():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match=r"Cannot reach .* that it is up"):
            ServerEngine(f"http://127.0.0.1:{unheard.getsockname()[1]}", retries=1)


BAD_REPLIES = {
    "no logprobs": altered(logprobs=None),
    "no logprobs, only null": altered(logprobs={"tokens": ["token_id:2"], "token_logprobs": [None]}),
    "stopped at 1 tokens, but max_tokens is 64": altered(finish_reason="length"),
    "gave up on a sample": altered(finish_reason="abort"),
    "out of memory": lambda _: (200, {"error": {"message": "out of memory"}}),
    "no token ids": altered(logprobs={"tokens": ["x"], "token_logprobs": [-1]}),
    "2 tokens but 1 logprobs": altered(token_ids=[5, 6]),
    "changed the prompt's tokens": altered(prompt_token_ids=[0, 1]),
    "gave 0 choices": lambda _: (200, {"choices": []}),
    "not a completion": lambda _: (200, {"status": "ok"}),
    "answered 200, with <html>": lambda _: (200, "<html>"),
    "answered 400, with too long": lambda _: (400, "too long"),
    "answered 200, with over 4,2": lambda _: (200, itertools.repeat("[]," * 10**5)),  # it never ends
    "answered 503, with over 4,2": lambda _: (503, itertools.repeat("[]," * 10**5)),
    "answered 200, with [[[": lambda _: (200, "[" * 10**5),
    "OverflowError": altered(token_ids=[1e999], logprobs={"content": [{"token_id": 1e999, "logprob": 0}]}),
    "answered 307": lambda _: (307, ""),
}


@pytest.mark.parametrize("cause", BAD_REPLIES)
def test_a_bad_reply_is_an_error_at_once_and_writes_nothing(server, cause, tmp_path, capsys):
    server.routes["/v1/completions"] = BAD_REPLIES[cause]
    assert cli.main(["record", f"--url={server.url}", f"--output={tmp_path}/out", "--batch-size=1"]) == 2
    assert cause in capsys.readouterr().err
    assert (len(bodies(server)), server.seen[-1][0], list(tmp_path.iterdir())) == (1, "/v1/completions", [])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (LogprobRequest(top=2), "listed fewer"),
        (LogprobRequest(token_ids=[9]), "listed fewer"),
        (LogprobRequest(prompt=True), "no logprobs for the prompt"),
    ],
)
def test_a_request_that_the_server_ignores_is_an_error(server, request_, cause):
    with pytest.raises(ValueError, match=cause):
        ServerEngine(server.url).generate([[1]], logprobs=request_)


def test_what_is_refused_before_sampling(server):
    with pytest.raises(ValueError, match="serves 'policy'"):
        ServerEngine(server.url, model="other")
    with pytest.raises(ValueError, match="the context holds 99"):
        ServerEngine(server.url, model="org/model").generate([[1] * 40])
    with pytest.raises(ValueError, match="such as http://"):
        ServerEngine(server.url.removeprefix("http://"))
    with pytest.raises(
        ValueError, match=r"^The URL may not hold a password or a query\. Put the key in \w+\.$"
    ):
        ServerEngine(server.url.replace("//", f"//me:{KEY}@"))
    del server.routes["/tokenize"]
    with pytest.raises(ValueError, match="Give token ids, or a tokenizer"):
        ServerEngine(server.url).generate(["text"])
    assert bodies(server) == []


def test_the_key_is_sent_and_neither_shown_nor_stored(server, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    command = [
        "record",
        f"--url={server.url}",
        "--api-key-env=MY_KEY",
        f"--output={tmp_path}/out",
        "--overwrite",
    ]
    assert cli.main([*command, "--dtype=bf16", "--model=./weights", "--engine-arg=model=policy"]) == 0
    assert {key for _, _, key in server.seen} == {f"Bearer {KEY}"}
    assert {(r.dtype, r.model) for r in read_rollouts(tmp_path / "out")} == {("bfloat16", "./weights")}
    stored = (tmp_path / "out").read_text() + repr(vars(ServerEngine(server.url, api_key_env="MY_KEY")))
    escaped = KEY.replace("/", "\\/").replace("+", "\\u002B")
    server.routes["/v1/models"] = lambda _: (401, " ".join([KEY, quote(KEY), escaped, "is wrong"]))
    assert cli.main(command) == 2
    monkeypatch.setenv("MY_KEY", f"{KEY}\nmore")
    assert cli.main(command) == 2
    shown = "".join(capsys.readouterr())
    assert "with <key> <key> <key> is wrong. Set MY_KEY" in shown
    assert KEY not in shown + stored
