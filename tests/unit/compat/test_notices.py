"""A model's notice comes once."""

import pytest
import torch

from nemo_logprobs.compat.transformers.notices import warn_once


def test_each_module_is_warned_of_once_at_the_callers_line():
    first, second = torch.nn.Identity(), torch.nn.Identity()
    with pytest.warns(UserWarning, match="notice") as caught:
        for number, module in enumerate([first, second, first]):
            warn_once(module, f"notice {number}", stacklevel=1)
    assert [(str(each.message), each.filename) for each in caught] == [
        ("notice 0", __file__),
        ("notice 1", __file__),
    ]
