"""Builds the model, and refuses one that does not fit the data."""

from typing import Any

import torch
import transformers

from aligner_data import DataModule
from aligner_data.config.training import TINY_MODEL
from aligner_data.errors import ConfigError, setting
from aligner_data.training.generation import samples_as_it_scores
from aligner_data.training.scoring import score_targets

# A base model and its chat version may differ in a few control tokens.
_LEAST_SHARED_VOCABULARY = 0.95


def load_model(name: str, tokenizer: Any, max_length: int | None) -> Any:
    """Load a causal language model in float32 on the CPU. A tiny one is made for `tokenizer` and `max_length`."""
    if name == TINY_MODEL:
        return _tiny_model(tokenizer, max_length)
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"model.name={name} cannot be loaded. Use tiny, or a causal model's Hugging Face name or folder. {error}"
        ) from error


def build_model(name: str, data: DataModule) -> Any:
    """Load the model to train, with the same weights on every rank, and check that it fits the data."""
    transformers.set_seed(data.config.seed % 2**32)
    model = load_model(name, data.tokenizer, data.config.max_length)
    if name == TINY_MODEL:
        return model
    _check_tokenizer(model, name, data)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions is not None and data.config.max_length > positions:
        raise ConfigError(
            f"data.max_length={data.config.max_length} is more than the {positions} positions of model.name={name}. "
            f"Set data.max_length={positions}."
        )
    if data.config.pack_to is not None and not _keeps_packed_samples_apart(model):
        raise ConfigError(
            f"model.name={name} lets packed samples attend to each other, so it would learn from its neighbours' "
            "text. Set data.pack_to=null."
        )
    if data.config.task == "ppo" and not samples_as_it_scores(model):
        raise ConfigError(
            f"model.name={name} gives other probabilities when it samples, with a cache and left padding, than when "
            "it scores, so PPO would learn from the wrong policy. Use a model that has only attention layers."
        )
    return model


def _tiny_model(tokenizer: Any, max_length: int | None) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=max_length,
    )
    return transformers.LlamaForCausalLM(config)


def _check_tokenizer(model: Any, name: str, data: DataModule) -> None:
    ours = data.tokenizer.get_vocab()
    mismatch = f"data.tokenizer={data.config.tokenizer} does not fit model.name={name}"
    fix = f"Set data.tokenizer to the model's own, as in {setting('data.tokenizer', name)}."
    embeddings = model.get_input_embeddings().num_embeddings
    if max(ours.values()) >= embeddings:
        raise ConfigError(f"{mismatch}: it has ids up to {max(ours.values())}, for {embeddings} embeddings. {fix}")
    try:
        own_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError):
        return  # A folder of weights alone has nothing to compare with.
    # For such a folder transformers may also make up a tokenizer that has only special tokens.
    theirs = own_tokenizer.get_vocab().items() - own_tokenizer.get_added_vocab().items()
    shared = len(theirs & ours.items())
    if shared < _LEAST_SHARED_VOCABULARY * len(theirs):
        raise ConfigError(f"{mismatch}: only {shared} of the model's {len(theirs)} tokens have the same id. {fix}")


@torch.no_grad()
def _keeps_packed_samples_apart(model: Any) -> bool:
    """Whether the second sample of a pack scores the same whatever the first one holds."""

    def second_sample(first: list[int]) -> torch.Tensor:
        pack = {
            "input_ids": torch.tensor([[*first, 7, 8, 9]]),
            "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]),
            "labels": torch.tensor([[-100, -100, -100, -100, 8, 9]]),
        }
        return score_targets(model, pack).log_probs

    return torch.allclose(second_sample([1, 2, 3]), second_sample([4, 5, 6]), atol=1e-4, rtol=0)
