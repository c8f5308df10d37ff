"""Draw what was found, as JSON, text and HTML. Nothing here decides."""
