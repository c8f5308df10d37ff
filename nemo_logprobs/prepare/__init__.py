"""From a user's arguments to a Call: validation, the opening exchange, and the self-check."""

__all__: list[str] = []
