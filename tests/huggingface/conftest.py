from types import SimpleNamespace

import pytest

from tests.huggingface.launch import results_of


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """The `folder` that two_ranks.py saved its checkpoints in, and its `results` by rank."""
    folder = tmp_path_factory.mktemp("two_ranks")
    return SimpleNamespace(folder=folder, results=results_of("two_ranks", folder))
