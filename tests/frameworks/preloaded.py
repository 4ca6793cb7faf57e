"""What the tests' fork server imports. Imports take most of a short process's life, so they are done once, here."""

import gc
import importlib
import io
from contextlib import redirect_stdout

from aligner_data.encoding.tokenizers.loading import load_tokenizer
from aligner_data.training.model import load_model
from tests.training.launching import command

for name in ("aligner_data.lightning", "aligner_data.training.loop", "megatron.core.models.gpt", "torch._dynamo"):
    importlib.import_module(name)

# transformers and Hydra import much of themselves only at their first use.
load_model("tiny", load_tokenizer("builtin"), max_length=8)
with redirect_stdout(io.StringIO()):
    command("train", "--cfg", "job", "data.seed=1", "data.train='${oc.env:HOME}'")

# Otherwise each child's first full collection would walk, and so copy, all of these modules.
gc.freeze()
