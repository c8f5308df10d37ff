"""The checker behind `nemo-logprobs parity`. Nothing here is public yet."""

__all__: list[str] = []
