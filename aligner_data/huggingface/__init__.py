"""`with_data_module`: the data module inside the Hugging Face `Trainer` and TRL's trainers."""

from aligner_data import ConfigError
from aligner_data.huggingface.grpo import GrpoAdapter
from aligner_data.huggingface.hooks import library_class, require
from aligner_data.huggingface.preferences import DpoAdapter, KtoAdapter, RewardAdapter
from aligner_data.huggingface.sft import SftAdapter, TrainerAdapter

__all__ = ["with_data_module"]

_ADAPTERS = {
    "Trainer": TrainerAdapter,
    "SFTTrainer": SftAdapter,
    "DPOTrainer": DpoAdapter,
    "RewardTrainer": RewardAdapter,
    "KTOTrainer": KtoAdapter,
    "GRPOTrainer": GrpoAdapter,
}


def with_data_module(trainer_class: type) -> type:
    """Make a trainer that takes its batches from a `DataModule` and resumes exactly, on any number of processes.

    Args:
        trainer_class: `transformers.Trainer`, TRL's `SFTTrainer`, `DPOTrainer`, `RewardTrainer`, `KTOTrainer` or
            `GRPOTrainer`, or your own subclass of one of them.

    Returns:
        A subclass that takes the same arguments, and `data=`, the data config, beside the datasets or in their place.
        Its `data` is the `DataModule`, and its `data_state` is the current `DataState`, which each checkpoint holds.

    Raises:
        ConfigError: If the class is another kind of trainer, or comes from a version of its library that lacks a
            method which is needed.

    Example:
        >>> SFTTrainer = with_data_module(SFTTrainer)
        >>> SFTTrainer(model=name, args=SFTConfig("run"), train_dataset=rows).train()
    """
    library = library_class(trainer_class) if isinstance(trainer_class, type) else None
    if library is None or library.__name__ not in _ADAPTERS or ".experimental." in library.__module__:
        raise ConfigError(
            f"with_data_module cannot adapt {trainer_class!r}. Pass one of the classes {', '.join(_ADAPTERS)}, or "
            "your own subclass of one."
        )
    adapter = _ADAPTERS[library.__name__]
    if issubclass(trainer_class, adapter):
        return trainer_class
    require(library, adapter.required_methods)
    return type(trainer_class.__name__, (adapter, trainer_class), {"__module__": __name__, "__doc__": adapter.__doc__})
