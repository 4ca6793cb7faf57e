"""`aligner-data export`: a run's checkpoint as a Hugging Face model folder."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from aligner_data.cache.tokenizer import LazyTokenizer
from aligner_data.cli import app
from aligner_data.cli.defaults import typed_keys
from aligner_data.cli.launches import recorded_stretches, run_folder
from aligner_data.config import DataConfig
from aligner_data.config.check import check_config
from aligner_data.encoding.encoder import Encoder
from aligner_data.errors import ConfigError, DataError, ResumeError
from aligner_data.history import TRAINERS_HISTORY
from aligner_data.order.stored import read_state
from aligner_data.order.timeline import Timeline
from aligner_data.tasks import TASKS

_POLICY_PREFIX = "policy."

logger = logging.getLogger(__name__)


def run(config: DictConfig) -> None:
    """Export the run that the config names."""
    app.required(config, "run", "outputs/sft")
    app.required(config, "to", "my-model")
    if (run_folder(config) / TRAINERS_HISTORY).exists():
        raise ConfigError(f"run={config.run} is a Hugging Face trainer's, whose checkpoints are model folders already.")
    stretches, target = recorded_stretches(config), Path(app.local_path("to", config.to))
    if target.exists() and (not target.is_dir() or any(not path.name.startswith(".") for path in target.iterdir())):
        raise ConfigError(f"to={config.to} already exists, and export replaces nothing. Name a new or an empty folder.")

    # These load torch, which a mistake should not wait for.
    from aligner_data.training import checkpoints
    from aligner_data.training.model import load_model

    path = checkpoints.checkpoint_to_export(run_folder(config), config.step)
    saved = checkpoints.load_checkpoint(path)
    state = read_state(saved["data"])
    stretch = next((each for each in reversed(stretches) if each.state.step < state.step), stretches[0])
    data = check_config(stretch.data)
    tokenizer = _trained_tokenizer(data, Timeline(state).settings_in_force)
    name = app.model_name(config.model.name) if ("model", "name") in typed_keys() else saved["identity"]["model.name"]
    model = load_model(name, tokenizer, Timeline(state).settings_in_force["max_length"])
    policy = {key: value for key, value in saved["model"].items() if key.startswith(_POLICY_PREFIX)}
    try:
        model.load_state_dict({key.removeprefix(_POLICY_PREFIX): value for key, value in policy.items()})
    except RuntimeError as error:
        raise ResumeError(
            f"The weights in {path} do not fit model.name={name}. Set model.name to the model that the run began with."
        ) from error
    _write_arguments_into_template(tokenizer, data)
    _add_stop_token(model.generation_config, tokenizer)
    _save(target, model, tokenizer)
    logger.info("Exported step %d to %s.", state.step, target)


def _trained_tokenizer(data: DataConfig, settings: Mapping[str, Any]) -> Any:
    """The tokenizer with the run's template, if both still have the digests that the checkpoint recorded."""
    options = {"tokenizer_kwargs": data.tokenizer_kwargs, "cache_dir": data.cache_dir}
    tokenizer = LazyTokenizer(data.tokenizer, rules_version=settings["rules_version"], **options)
    summary = tokenizer.summary(data.chat_template, data.chat_template_kwargs)
    for key, digest in {"tokenizer": summary.tokenizer_digest, "chat_template": summary.template_digest}.items():
        if settings[key] != digest:
            raise ResumeError(
                f"The {key.replace('_', ' ')} in {getattr(data, key) or data.tokenizer} is not the one that the run "
                f"was trained with. Put it back, or say where it is now with data.{key}."
            )
    return tokenizer.with_template(data.chat_template)


def _write_arguments_into_template(tokenizer: Any, data: DataConfig) -> None:
    """A tokenizer's folder has no place for `chat_template_kwargs`, so they become the template's own defaults."""
    own = (source.get("chat_template_kwargs") for source in data.blend.values())
    first, *others = everywhere = [(data.chat_template_kwargs if each is None else each) or {} for each in own]
    shared = {name: value for name, value in first.items() if all((name, value) in each.items() for each in others)}
    for name in sorted(set().union(*everywhere) - shared.keys()):
        logger.info("The run's sources differ in %s, so the template keeps its own default for it.", name)
    # Jinja reads Python's literals, and drops the line break after a tag.
    lines = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {value!a} %}}{{% endif %}}\n"
        for name, value in shared.items()
        if name.isidentifier()
    )
    if isinstance(templates := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: lines + text for name, text in templates.items()}
    elif templates:
        tokenizer.chat_template = lines + templates


def _add_stop_token(generation_config: Any, tokenizer: Any) -> None:
    """Let generation stop at the token that replies were trained to end in, which the template may choose."""
    stop = Encoder(rules=TASKS["sft"].encoding, tokenizer=tokenizer, fast=False).stop_token
    stops = [tokenizer.eos_token_id, *([tokenizer.convert_tokens_to_ids(stop)] if stop else [])]
    known = generation_config.eos_token_id
    known = known if isinstance(known, list) else [known]
    if missing := [stop for stop in dict.fromkeys(stops) if stop is not None and stop not in known]:
        generation_config.eos_token_id = [stop for stop in known if stop is not None] + missing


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
