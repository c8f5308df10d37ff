"""Policy workers for the mixin's tests, and settings to give them."""

from nemo_logprobs.policy import SamplingLogprobsMixin

VOCAB = 12


FILTERS = {"temperature": 0.7, "top_k": 8, "top_p": 0.9}


EDITS = {
    "none": {},
    "repetition": {"repetition_penalty": 1.7},
    "presence": {"presence_penalty": 0.9},
    "frequency": {"frequency_penalty": -0.4},
    "bias": {"logit_bias": {1: 2.5, 11: -1.0}},
    "allowed": {"allowed_token_ids": [0, 1, 2, 4, 7, 11]},
    "bad-words": {"bad_words": [[5], [0, 1], [2, 1], [1, 2, 0]]},
    "min-tokens": {"min_tokens": 3, "stop_token_ids": [2, 9]},
}


EDITS["all"] = {key: value for edits in EDITS.values() for key, value in edits.items()}


class Worker(SamplingLogprobsMixin):
    def __init__(self, generation, **overrides):
        self.cfg, self.sampling_overrides = {"generation": generation}, overrides


def v0(**generation):
    return V0Worker(generation)


class V0Worker(Worker):
    def __init__(self, generation):
        super().__init__(generation, engine_kind="v0")
