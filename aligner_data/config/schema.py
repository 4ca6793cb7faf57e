"""The keys of the `data` node, with their types and defaults. docs/config.md says what each means."""

from dataclasses import dataclass, field, fields
from typing import Any

from hydra.core.config_store import ConfigStore

from aligner_data.config.stored import with_stars
from aligner_data.errors import hide_secrets
from aligner_data.reading.records.schemas.columns import COLUMN_NAMES

RULES_VERSION = 2  # of a new run


@dataclass(kw_only=True)
class DataConfig:
    """The typed schema of the `data` node, registered with Hydra as `data/aligner_data_schema`.

    Each field is a config key, and docs/config.md explains them all. `DataModule.from_config` takes one of these, a
    `DictConfig` or a plain dict with the same keys, and checks the values. A key whose default depends on the data, the
    model or the saved run is None until then, and `DataModule.config` shows its value in force.

    Example:
        >>> DataConfig(train="chats.jsonl", tokenizer="builtin", global_batch_size=16).to_dict()["task"]
        'sft'
    """

    _target_: str = "aligner_data.DataModule"
    _recursive_: bool = False

    task: str = "sft"
    max_new_tokens: int = 256
    samples_per_prompt: int = 1

    # Mappings are typed Any, because Hydra cannot add a key under an Optional[dict] that is None.
    train: Any = None
    blend: Any = None
    samples_per_epoch: int | None = None
    weight_by: str = "samples"
    weight_schedule: Any = None
    validation: Any = None
    validation_sets: Any = None
    hold_out_by: str | None = None
    deduplicate: str | None = None
    decontaminate: Any = None
    schema: str | None = None
    # Every name is listed, so that `data.columns.prompt=q` needs no plus.
    columns: Any = field(default_factory=lambda: dict.fromkeys(sorted(COLUMN_NAMES)))
    transform: Any = None
    ignore: Any = None
    string_prompts: str | None = None

    tokenizer: Any = None
    tokenizer_kwargs: Any = None
    processor: Any = None
    processor_kwargs: Any = None
    image_folder: Any = None
    fast_tokenizer: bool = True
    chat_template: Any = None
    chat_template_kwargs: Any = None
    train_on: str = "assistant"
    match_inference: bool | None = None
    keep_special_tokens: Any = None
    max_length: int | None = None
    overlong: str | None = None
    bad_rows: str = "error"

    seed: int = 1234
    split_seed: int = 0
    shuffle: bool = True
    global_batch_size: int = 32
    global_batch_tokens: int | None = None
    micro_batch_size: int = 4
    batch_size_schedule: Any = None
    last_batch: str | None = None
    on_change: str = "error"
    rules_version: int | None = None

    validation_global_batch_size: int | None = None
    validation_micro_batch_size: int | None = None
    validation_shuffle: str = "fresh"
    validation_by_source: bool = False
    limit_val_batches: int | float = 1.0

    layout: str = "huggingface"
    pack_to: int | None = None
    pack_fixed_shape: bool = False
    micro_batches_multiple_of: int = 1
    balance: bool = True
    equal_micro_batches: bool | None = None
    pad_to_multiple_of: int | None = None

    num_workers: int | None = None
    pin_memory: bool = False
    cache_dir: Any = None
    prepare_processes: int | None = None

    def __repr__(self) -> str:
        shown = with_stars(self.to_dict())
        return hide_secrets(f"DataConfig({', '.join(f'{key}={value!r}' for key, value in shown.items())})")

    def to_dict(self) -> dict[str, Any]:
        """Give the keys as a plain dict, which `DataModule.from_config` takes too.

        Returns:
            Every key with its value. The values are not copied.
        """
        return {each.name: getattr(self, each.name) for each in fields(self) if not each.name.startswith("_")}


# Hydra checks any config of the same name against this one, so the name must be none that a user would choose.
ConfigStore.instance().store(group="data", name="aligner_data_schema", node=DataConfig, provider="aligner_data")
