"""Find the cause of a mismatch, and give the verdict."""
