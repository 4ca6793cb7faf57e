"""Hugging Face models from a folder: those that fit the data train, and the others are refused."""

import pytest
import tokenizers
import torch
import transformers

from aligner_data import ConfigError, DataModule
from aligner_data.training.model import build_model
from aligner_data.training.scoring import score_targets
from tests.training.launching import assert_same_run, train

pytestmark = pytest.mark.slow


def module(**options):
    return DataModule.from_config({"train": "builtin:sft", "tokenizer": "builtin", "max_length": 512, **options})


def save_gpt2(folder, vocabulary_size=300):
    config = transformers.GPT2Config(vocab_size=vocabulary_size, n_positions=512, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


def test_a_model_with_dropout_in_a_relative_folder_resumes_bitwise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_gpt2(tmp_path / "gpt2")
    options = ["model.name=gpt2", "data.train=builtin:sft", "data.tokenizer=builtin", "data.max_length=512"]
    train(tmp_path / "resumed", *options, "trainer.max_steps=1")
    train(tmp_path / "resumed", *options, "trainer.max_steps=3")
    assert_same_run(tmp_path / "resumed", train(tmp_path / "unbroken", *options, "trainer.max_steps=3"))


def test_a_tokenizer_with_more_ids_than_the_model_has_embeddings_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"does not fit .* for 100 embeddings"):
        build_model(save_gpt2(tmp_path, vocabulary_size=100), module())


def test_a_tokenizer_whose_ids_mean_other_tokens_to_the_model_is_refused(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"word{n}": n for n in range(300)}, unk_token="word0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"data.tokenizer=builtin does not fit .* only 0 of"):
        build_model(save_gpt2(tmp_path), module())


def test_rows_longer_than_the_models_positions_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"Set data\.max_length=512"):
        build_model(save_gpt2(tmp_path), module(max_length=600))


def test_packing_is_refused_only_for_a_model_that_lets_samples_see_each_other(tmp_path):
    torch.manual_seed(0)
    config = transformers.BloomConfig(vocab_size=300, hidden_size=32, n_layer=1, n_head=2, initializer_range=0.2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path / "bloom")
    with pytest.raises(ConfigError, match=r"Set data\.pack_to=null"):
        build_model(str(tmp_path / "bloom"), module(pack_to=512))
    assert build_model(save_gpt2(tmp_path / "gpt2"), module(pack_to=512)).config.model_type == "gpt2"


def test_ppo_is_refused_only_for_a_model_that_samples_otherwise_than_it_scores(tmp_path):
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=300, hidden_size=32, num_hidden_layers=2, state_size=4)
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path / "mamba")
    prompts = module(task="ppo", train="builtin:ppo")
    with pytest.raises(ConfigError, match="PPO would learn from the wrong policy"):
        build_model(str(tmp_path / "mamba"), prompts)
    assert build_model(save_gpt2(tmp_path / "gpt2"), prompts).config.model_type == "gpt2"


@pytest.mark.parametrize("logits_scaling", [1.0, 0.05])
def test_scores_equal_the_models_own_loss_even_if_it_scales_its_logits(logits_scaling):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.GraniteConfig(vocab_size=300, logits_scaling=logits_scaling, **sizes)
    model, data = transformers.GraniteForCausalLM(config), module(global_batch_size=16, micro_batch_size=16)
    (micro_batch,) = next(iter(data.train_dataloader(data.initial_state()))).micro_batches
    log_probs = score_targets(model, micro_batch).log_probs
    assert len(log_probs) > 128
    torch.testing.assert_close(-log_probs.mean(), model(**micro_batch).loss)
