import os

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")

from trl_runs import checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"))
