"""`token_logprobs` under other projects' signatures: see `nemo_rl` and `megatron`. Nothing is patched."""
