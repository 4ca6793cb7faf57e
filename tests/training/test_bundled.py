"""The bundled data is what its program makes."""

from pathlib import Path

from aligner_data.bundled import generate


def test_the_program_writes_the_bundled_files_byte_for_byte(tmp_path, monkeypatch):
    bundled = Path(generate.__file__).parent
    monkeypatch.setattr(generate, "__file__", str(tmp_path / "generate.py"))
    generate.main()
    made = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert made == {path.name: path.read_bytes() for path in bundled.glob("*.jsonl")}
