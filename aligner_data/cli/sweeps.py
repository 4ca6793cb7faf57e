"""Where a sweep writes: the folder of each job, and Hydra's own folder."""

import hashlib
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from aligner_data.compat.sweeps import version_1_digest
from aligner_data.config import DataConfig
from aligner_data.config.stored import without_secrets
from aligner_data.config.training import CommandConfig

_NOT_IN_THE_LABEL = ("trainer.output_dir=", "data.rules_version=")


def job_folder(parent: Path, config: DictConfig, overrides: list[str]) -> Path:
    """A job's folder, named so that a repeated sweep resumes each job and no job resumes another.

    The name is the overrides in plain letters and a digest of the config. Secrets do not count, so they can be renewed.
    Nor do keys at their defaults, so an upgrade that adds one does not start a sweep anew.
    """
    typed = " ".join(text for text in overrides if not text.lstrip("+").startswith(_NOT_IN_THE_LABEL))
    # No = or comma, so that the folder can be named in an override.
    label = re.sub(r"[^\w.-]+", "_", typed.replace("=", "-"), flags=re.ASCII)[:120] or "job"
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    values["data"] = without_secrets(values["data"])
    defaults = {**asdict(CommandConfig()), "data": asdict(DataConfig())}
    older = version_1_digest(values, defaults)
    if config.data.rules_version != 2 and (folder := parent / f"{label}-{older[:10]}").is_dir():
        return folder
    digest = hashlib.sha256(OmegaConf.to_yaml(_changed(values, defaults), sort_keys=True).encode()).hexdigest()
    return parent / f"{label}-{digest[:10]}"


def hydra_sweep_folder(config: DictConfig, scratch: str, lasting: str) -> str:
    """`hydra.sweep.dir`. Hydra's own launcher only copies the config there, but submitit keeps its jobs' logs."""
    return scratch if config.hydra.launcher._target_.endswith(".BasicLauncher") else lasting


def _changed(values: Any, defaults: Any) -> Any:
    if not (isinstance(values, dict) and isinstance(defaults, dict)):
        return values
    return {key: _changed(value, defaults.get(key)) for key, value in values.items() if value != defaults.get(key)}
