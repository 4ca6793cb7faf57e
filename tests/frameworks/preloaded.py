"""What the tests' fork server imports. Imports take most of a short process's life, so they are done once, here."""

import gc
import importlib

for name in (
    "aligner_data.cli.train",
    "aligner_data.lightning",
    "aligner_data.training.loop",
    "megatron.core.models.gpt",
    "tests.training.launching",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.tokenization_utils_tokenizers",
):
    importlib.import_module(name)

# Otherwise each child's first full collection would walk, and so copy, all of these modules.
gc.freeze()
