"""`with_data_module`: the data module inside the Hugging Face `Trainer` and TRL's trainers."""

from aligner_data import ConfigError
from aligner_data.huggingface.dpo import DpoAdapter
from aligner_data.huggingface.grpo import GrpoAdapter
from aligner_data.huggingface.hooks import check_hooks, library_class
from aligner_data.huggingface.sft import SftAdapter, TrainerAdapter

__all__ = ["with_data_module"]

_ADAPTERS = {"Trainer": TrainerAdapter, "SFTTrainer": SftAdapter, "DPOTrainer": DpoAdapter, "GRPOTrainer": GrpoAdapter}


def with_data_module(trainer_class: type) -> type:
    """Make a trainer that takes its batches from a `DataModule` and resumes exactly, on any number of processes.

    Args:
        trainer_class: `transformers.Trainer`, TRL's `SFTTrainer`, `DPOTrainer` or `GRPOTrainer`, or your own subclass
            of one of them.

    Returns:
        A subclass that takes `data=`, the data config, in place of `train_dataset` and `eval_dataset`. Its `data` is
        the `DataModule`, and its `data_state` is the current `DataState`, which is saved in each checkpoint.

    Raises:
        ConfigError: If the class is another kind of trainer, overrides a method that would never be called, or comes
            from a version of its library that lacks a method which is needed.

    Example:
        >>> data = {"train": "chats.jsonl", "tokenizer": name, "global_batch_size": 32, "micro_batch_size": 4}
        >>> trainer = with_data_module(SFTTrainer)(model=name, args=SFTConfig("run"), data=data)
        >>> trainer.train()
    """
    library = library_class(trainer_class) if isinstance(trainer_class, type) else None
    if library is None or library.__name__ not in _ADAPTERS:
        raise ConfigError(
            f"with_data_module cannot adapt {trainer_class!r}. Pass one of the classes {', '.join(_ADAPTERS)}, or "
            "your own subclass of one."
        )
    adapter = _ADAPTERS[library.__name__]
    if issubclass(trainer_class, adapter):
        return trainer_class
    check_hooks(trainer_class, adapter.required_methods)
    return type(trainer_class.__name__, (adapter, trainer_class), {"__module__": __name__, "__doc__": adapter.__doc__})
