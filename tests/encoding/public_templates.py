"""The chat templates that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

from aligner_data.encoding.encoder import Encoder
from aligner_data.tasks import TASKS
from tests.encoding.helpers import shared_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def encoder_for(name, **settings):
    settings = {
        "chat_template": source(name),
        "chat_template_kwargs": TOKENS,
        "max_length": 10**5,
        "fast": False,
    } | settings
    return Encoder(rules=TASKS["sft"].encoding, tokenizer=shared_tokenizer("builtin"), **settings)
