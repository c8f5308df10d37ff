"""Run the model, and reduce each row of logits to our logprobs, running totals and a small sketch."""
