"""The chat templates that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
