"""Score a few rollouts again with one thing changed, to see whether that reproduces a side's logprobs."""
