"""`aligner-data export`: a run's checkpoint as a Hugging Face model folder."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from aligner_data.cache.tokenizer import LazyTokenizer
from aligner_data.cli import app
from aligner_data.cli.launches import recorded_launches, required, run_folder, typed_keys
from aligner_data.config import DataConfig
from aligner_data.config.check import check_config
from aligner_data.errors import ConfigError, DataError, ResumeError
from aligner_data.order.stored import read_state
from aligner_data.order.timeline import Timeline

_POLICY_PREFIX = "policy."

logger = logging.getLogger(__name__)


def main() -> None:
    """Export the run that the command line names."""
    app.run(_export)


def _export(config: DictConfig) -> None:
    required(config, "run", "outputs/sft")
    required(config, "to", "my-model")
    launches, target = recorded_launches(config), Path(app.local_path("to", config.to))
    if target.exists() and (not target.is_dir() or any(not path.name.startswith(".") for path in target.iterdir())):
        raise ConfigError(f"to={config.to} already exists, and export replaces nothing. Name a new or an empty folder.")

    # These load torch, which `--cfg job` and a mistake should not wait for.
    from aligner_data.training import checkpoints
    from aligner_data.training.model import load_model

    path = checkpoints.checkpoint_to_export(run_folder(config), config.step)
    saved = checkpoints.load_checkpoint(path)
    step = saved["data"]["step"]
    launch = next((launch for launch in reversed(launches) if launch.state["step"] < step), launches[0])
    data = check_config(launch.data)
    tokenizer = _trained_tokenizer(data, Timeline(read_state(saved["data"])).settings)
    name = app.model_name(config.model.name) if ("model", "name") in typed_keys() else saved["identity"]["model.name"]
    model = load_model(name, tokenizer, data.max_length)
    policy = {key: value for key, value in saved["model"].items() if key.startswith(_POLICY_PREFIX)}
    try:
        model.load_state_dict({key.removeprefix(_POLICY_PREFIX): value for key, value in policy.items()})
    except RuntimeError as error:
        raise ResumeError(
            f"The weights in {path} do not fit model.name={name}. Set model.name to the model that the run began with."
        ) from error
    _save(target, model, tokenizer)
    logger.info("Exported step %d to %s.", step, target)
    for variables in _template_variables(data):
        logger.warning("The run rendered its chats with %s. Pass the same to apply_chat_template.", variables)


def _trained_tokenizer(data: DataConfig, settings: dict[str, Any]) -> Any:
    """The tokenizer with the run's template, if both still have the digests that the checkpoint recorded."""
    tokenizer = LazyTokenizer(data.tokenizer, tokenizer_kwargs=data.tokenizer_kwargs, cache_dir=data.cache_dir)
    summary = tokenizer.summary(data.chat_template, data.chat_template_kwargs)
    for key, digest in {"tokenizer": summary.tokenizer_digest, "chat_template": summary.template_digest}.items():
        if settings[key] != digest:
            raise ResumeError(
                f"The {key.replace('_', ' ')} in {getattr(data, key) or data.tokenizer} is not the one that the run "
                f"was trained with. Put it back, or say where it is now with data.{key}."
            )
    return tokenizer.with_template(data.chat_template)


def _template_variables(data: DataConfig) -> list[str]:
    """A tokenizer's folder has no place for these."""
    everywhere = [data.chat_template_kwargs, *(source.get("chat_template_kwargs") for source in data.blend.values())]
    return sorted({str(variables) for variables in everywhere if variables})


def _save(target: Path, model: Any, tokenizer: Any) -> None:
    """config.json arrives last, so that transformers never loads a folder that a kill left unfinished."""
    from safetensors import SafetensorError

    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target) as staging_dir:
            model.save_pretrained(staging_dir)
            tokenizer.save_pretrained(staging_dir)
            for path in sorted(Path(staging_dir).iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(target / path.name)
    except (OSError, SafetensorError) as error:
        raise DataError(f"to={target} cannot be written: {error}. Free some space, or name another folder.") from error
