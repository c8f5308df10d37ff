"""Reading a trainer's or an engine's sampling settings."""

__all__: list[str] = []
