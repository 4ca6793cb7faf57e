import pytest

from tests.images.pictures import write_pictures


@pytest.fixture
def pictures(tmp_path):
    return write_pictures(tmp_path)
