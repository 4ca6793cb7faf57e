"""Other people's data files, which are not part of the repository."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_file(name):
    """The path of a real data file. Skips the test where the file is absent."""
    if not (FOLDER / name).exists():
        pytest.skip(f"needs the third-party file {name} in {FOLDER}")
    return FOLDER / name
