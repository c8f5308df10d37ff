"""Ranks: their shards, DTensors, raising on all of them, and starting them."""

__all__: list[str] = []
