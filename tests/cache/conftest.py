import pytest

from aligner_data.cache import pieces, preparation
from aligner_data.cache.encode import RowEncoder


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def small_units(monkeypatch):
    """A piece is about 30 rows, so that a few hundred rows behave as gigabytes do."""
    monkeypatch.setattr(pieces, "PIECE_BYTES", 3000)
    monkeypatch.setattr(preparation, "UNIT_BYTES", 6000)


@pytest.fixture
def encoded(monkeypatch):
    """The file and line of each record that this process encodes."""
    places, encode = [], RowEncoder.encode

    def counting(self, records, lines_before):
        places.extend((record.file, record.line) for record in records)
        return encode(self, records, lines_before)

    monkeypatch.setattr(RowEncoder, "encode", counting)
    return places
