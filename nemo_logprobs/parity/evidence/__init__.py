"""What the numbers show about each side: the settings that fit, and where the errors lie."""
