"""The fused LM head: scoring from hidden states, a chunk of rows at a time.

`function.py` is the way in. `schedule.py` chooses what forward leaves for backward, and `forward.py` and
`backward.py` carry that out. What differs between the three operations is a `Scorer`.
"""

__all__: list[str] = []
