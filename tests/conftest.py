import os

import pytest

# Tests run side by side on few cores, where a thread pool in each process only gets in the way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL's trainers would report each construction


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's cache."""
    os.environ["ALIGNER_DATA_CACHE"] = str(tmp_path_factory.mktemp("cache"))
