import pytest

from tests.files.servers import s3_server, web_server


@pytest.fixture
def folder(tmp_path):
    """A folder to serve. Its name is its prefix in the bucket, so it differs between tests, and names no split."""
    path = tmp_path / f"rows-{tmp_path.name.encode().hex()}"
    path.mkdir()
    return path


@pytest.fixture
def web(folder):
    with web_server(folder) as settings:
        yield settings


@pytest.fixture(scope="session")
def running_s3():
    with s3_server() as settings:
        yield settings


@pytest.fixture
def s3(running_s3):
    running_s3.refuses = running_s3.drops = False
    running_s3.downloads.clear()
    return running_s3
