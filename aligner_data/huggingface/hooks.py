"""What the adapters rely on in transformers and TRL, much of which is private there."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from aligner_data import ConfigError

# The adapters replace these without calling them, or never reach them.
_BYPASSED_METHODS = (
    "get_train_dataloader",
    "get_eval_dataloader",
    "get_resumed_dataloader",
    "get_batch_samples",
    "set_initial_training_values",
    "prediction_step",
    "_get_dataloader",
    "_get_train_sampler",
    "_get_eval_sampler",
    "_prepare_dataset",
    "_tokenize_prompts",
)


def library_class(cls: type) -> type | None:
    """The nearest class that transformers or TRL defines among `cls` and its parents."""
    return next((each for each in cls.__mro__ if _package(each) in ("transformers", "trl")), None)


def check_hooks(trainer_class: type, required_methods: Iterable[str]) -> None:
    """Refuse a library that lacks a method, and a user's subclass whose own method would never be called."""
    library = library_class(trainer_class)
    require(library, required_methods)
    for name in _BYPASSED_METHODS:
        if getattr(trainer_class, name, None) is not getattr(library, name, None):
            raise ConfigError(
                f"{trainer_class.__name__} overrides {name}, which would never be called: the data module makes the "
                "batches. Remove it, and use the data config for the samples and compute_loss for the loss."
            )


def require(owner: Any, names: Iterable[str]) -> None:
    """Refuse a version of a library that lacks one of `names`. An override of a renamed method would just not run."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise ConfigError(
            f"{label} has no {', '.join(missing)}, which with_data_module relies on. This is transformers "
            f"{version('transformers')}. Install the versions of transformers, TRL and accelerate that it is tested "
            "on: pip install 'aligner-data[huggingface]'."
        )


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give attributes of `owner` other values until the block ends."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
