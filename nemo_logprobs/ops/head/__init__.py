"""The LM head fused with the scoring, so that the logits never exist whole."""

__all__: list[str] = []
