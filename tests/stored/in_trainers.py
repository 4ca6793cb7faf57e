"""A run of a Hugging Face trainer that notes what its model is given."""

import torch
import transformers
import trl

from aligner_data.huggingface import with_data_module
from tests.stored.following import digest

_TRAINERS = {
    "plain": (transformers.Trainer, transformers.TrainingArguments),
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
}


def _model():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=260, tie_word_embeddings=True, **sizes))
    for parameter in model.parameters():  # by a formula, which no version of a library changes
        parameter.data = torch.arange(parameter.numel()).square().sin().view_as(parameter)
    return model


def train(kind, config, checkpoint=None, **fields):
    """For each step, a digest of its sequences and its loss, which shows the masks. GRPO gives its prompts alone."""
    sequences, model = {}, _model()

    def note(found):
        sequences.setdefault(str(trainer.state.global_step + 1), []).extend(found)

    def note_inputs(_, __, inputs):
        if torch.is_grad_enabled() and kind != "grpo":
            rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
            note(ids[real.bool()].tolist() for ids, real in rows if real.sum() > 2)  # filler is shorter

    def reward(answer, **_):
        note(answer)
        return [0.0] * len(answer)

    model.model.register_forward_pre_hook(note_inputs, with_kwargs=True)
    base, arguments = _TRAINERS[kind]
    quiet = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "disable_tqdm": True}
    args = arguments(output_dir=kind, optim="sgd", learning_rate=0.1, logging_steps=1, **quiet, **fields)
    others = {"dpo": {"ref_model": _model()}, "grpo": {"reward_funcs": reward}}.get(kind, {})
    trainer = with_data_module(base)(model=model, args=args, data=config, **others)
    trainer.train(resume_from_checkpoint=checkpoint)
    losses = {str(entry["step"]): entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
    return {step: digest(sorted(found)) for step, found in sequences.items()}, {
        step: losses[step] for step in sequences
    }
