"""The machinery behind `nemo-logprobs bench`. The command and its JSON are the interface."""

__all__: list[str] = []
