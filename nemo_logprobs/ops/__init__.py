"""The differentiable operations, on plain tensors that have been checked."""

__all__: list[str] = []
