"""One small line of a rollout file."""

FILTERS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05}


RECORD = {
    "model": "some/model",
    "dtype": "float32",
    "engine_kind": "v0",
    "prompt_token_ids": [1, 2],
    "token_ids": [3, 4, 5],
    "logprobs": [-0.5, -1.0, -2.0],
    "sampling_params": FILTERS,
}
