"""Completions as a sampler drew them, and the file that holds them. Nothing here is public yet."""

__all__: list[str] = []
