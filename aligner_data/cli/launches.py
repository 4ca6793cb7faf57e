"""The stretches of steps that `show` and `find` look into: a run's recorded launches, or a config's one.

A run's folder may come from anyone. So nothing that it names is imported or called: such values are taken from the
command line instead, or else the samples come from the cache.
"""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from aligner_data.cli.app import local_path
from aligner_data.cli.defaults import data_config, open_data, typed_keys
from aligner_data.config.check import check_config
from aligner_data.config.stored import (
    OBJECT,
    Key,
    code_keys,
    keys_with_secrets,
    secret_keys,
    value_at,
    with_secrets,
    with_value,
    without_secrets,
)
from aligner_data.config.training import end_of_skip, last_step_of
from aligner_data.dataset.corpus import Corpus
from aligner_data.dataset.snapshot import open_snapshot
from aligner_data.errors import ConfigError, DataError
from aligner_data.history import Exclusion, Launch, read_exclusions, read_history, recorded_progress
from aligner_data.inspection import check_unchanged
from aligner_data.loaders.run import Run
from aligner_data.order.state import DataState
from aligner_data.order.stored import read_state
from aligner_data.order.timeline import Timeline
from aligner_data.topology import Topology
from aligner_data.training import journal

_MOVABLE = ("tokenizer", "chat_template", "processor", "image_folder", "cache_dir")


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """The steps after `state` up to `last_step`, and how to open their data."""

    state: DataState
    last_step: int
    skip_steps: list[list[int]]
    opened: Run | None = None  # the data, if it is open already. The fields below say how to open any other.
    data: dict[str, Any] = field(default_factory=dict)  # a blend of mappings, without the sets only validated on
    withheld: dict[Key, Any] = field(default_factory=dict)  # the code and the objects that were taken out of `data`
    dp_size: int = 1
    exclusions: Sequence[Exclusion] = ()
    snapshot: str | None = None
    lacks_login: Sequence[str] = ()  # the keys that had a login, which the command was not given
    is_outdated: bool = False  # whether a later launch accepted a change of its sources

    def is_skipped(self, step: int) -> bool:
        """Whether `trainer.skip_steps` passed over a step."""
        return end_of_skip(self.skip_steps, step) is not None

    def run(self) -> Run:
        """All its data, if that is still what the run read."""
        if self.opened:
            return self.opened
        corpus = self.open()
        run = Run(corpus.given, Topology(dp_size=self.dp_size), corpus=corpus)
        check_unchanged(run, self.state)
        return run

    def courses(self, run: Run, last_step: int) -> Iterator[tuple[DataState, int]]:
        """Up to `last_step`, each state from which the order goes on undisturbed, with the step to which it does."""
        state = self.state
        for step, sample_ids in self.exclusions:
            if step < last_step:
                yield state, step
                state = run.exclude(run.timeline(state).skip(step - state.step), sample_ids)
        yield state, last_step

    def open(self, only: Sequence[str] | None = None) -> Corpus:
        """The sources, or only some. The state has their weights, so those need none."""
        if self.opened:
            return self.opened.corpus
        data = self.data
        if only is not None:
            blend = {name: {**data["blend"][name], "weight": 1, "passes": None} for name in only}
            data = {**data, "weight_schedule": None, "blend": blend}
        config, saved = check_config(data), Timeline(self.state).settings_in_force
        withheld = [key for key in self.withheld if key[0] != "blend" or key[1] in data["blend"]]
        if (withheld or self.is_outdated) and (corpus := self.snapshot and open_snapshot(self.snapshot, config, saved)):
            return corpus
        if withheld:
            raise self._lost(withheld, config.cache_dir)
        try:
            return Corpus(config, saved=saved)
        except (ConfigError, DataError) as error:
            if not self.lacks_login:
                raise
            raise type(error)(
                f"{error} The run had a login for {' and '.join(self.lacks_login)}, which a run's folder never holds. "
                "Add the same override or config file as for training."
            ) from error

    def _lost(self, keys: list[Key], cache_dir: str) -> DataError:
        dotted = (".".join(("data", *key)).replace("data.blend.train", "data.train") for key in keys)
        names = ", ".join(map(shlex.quote, dotted))
        way = f"A run's folder is not trusted with code, so pass {names} again, as for training"
        if any(value_at(self.withheld[key], (OBJECT,)) for key in keys):
            way = f"The run had {names} in memory, so let its script start again with this cache"
        return DataError(
            f"The cache in {cache_dir} lacks this run's samples. {way}. If the cache has moved, set data.cache_dir."
        )


def stretches_of(config: DictConfig) -> list[Stretch]:
    """What a command is asked about, oldest first. Without `run`, that is the run that the config would give."""
    if config.run is not None:
        return recorded_stretches(config)
    run = open_data(data_config(config), lambda data: Run(data, Topology()))
    skipped, end = [list(span) for span in config.trainer.skip_steps], last_step_of(config.trainer, run.total_steps)
    return [Stretch(state=run.start, last_step=end, skip_steps=skipped, opened=run)]


def recorded_stretches(config: DictConfig) -> list[Stretch]:
    """The launches in the folder `run`, with the places, the code and the secrets that the command was given."""
    recorded, given = read_history(run_folder(config)), check_config(config.data).to_dict()
    moved = _typed_places(given, recorded[-1].data)
    own = _as_mappings({**given, "blend": {"train": given["train"], **(given["blend"] or {})}})
    launches = [(launch, read_state(launch.state), _training_only(without_secrets(launch.data))) for launch in recorded]

    def identity(state: DataState, name: str) -> tuple[str, str | None]:
        return name, Timeline(state).sources.get(name, {}).get("content")

    # A file is looked for where the command line says, or else where the run last read the same bytes.
    last_paths = {
        identity(state, name): node.get("path") for _, state, data in launches for name, node in data["blend"].items()
    }
    ends, stretches = [*(launch.step for launch in recorded[1:]), recorded[-1].last_step], []
    exclusions = read_exclusions(run_folder(config))
    for (launch, state, data), end in zip(launches, ends, strict=True):
        for name, node in data["blend"].items():
            if node.get("path"):
                node["path"] = last_paths[identity(state, name)] or node["path"]
        for key, place in moved.items():
            parent = value_at(data, key[:-1])
            if key[-1] != "path" or (parent and parent.get("path") and "_target_" not in parent):
                parent[key[-1]] = place
        data, withheld = _with_given_code(data, own)
        stretches.append(
            Stretch(
                state=state,
                last_step=end,
                data=with_secrets(data, own),
                dp_size=launch.dp_size,
                skip_steps=launch.skip_steps,
                withheld=withheld,
                exclusions=[each for each in exclusions if launch.step <= each[0] < end],
                snapshot=launch.snapshot,
                lacks_login=_lacking_logins(launch, given),
                is_outdated=_is_outdated(state, launches[-1][1]),
            )
        )
    return stretches


def run_folder(config: DictConfig) -> Path:
    """The absolute path of `run`."""
    return Path(local_path("run", config.run))


def steps_so_far(config: DictConfig) -> int | None:
    """The last step that the run has trained. It is None without `run`, or if the trainer has not said."""
    if config.run is None:
        return None
    steps = run_folder(config) / journal.STEPS
    return journal.last_step(steps) if steps.exists() else recorded_progress(steps.parent)


def _is_outdated(state: DataState, newest: DataState) -> bool:
    then, now = Timeline(state), Timeline(newest)
    return any(name not in now.drawn_sources or then.sources[name] != now.sources[name] for name in then.drawn_sources)


def _lacking_logins(launch: Launch, given: dict[str, Any]) -> list[str]:
    lacking = set(launch.needs_login).difference(keys_with_secrets(given))
    return sorted(key for key in lacking if not key.startswith("data.validation"))


def _with_given_code(data: dict[str, Any], given: dict[str, Any]) -> tuple[dict[str, Any], dict[Key, Any]]:
    """`data` with the command's own code in place of the recorded, and the values for which it has none."""
    withheld, own = {}, code_keys(given)
    for key in code_keys(data):
        value, recorded = value_at(given, key) if key in own else None, value_at(data, key)
        if value is None:
            withheld[key] = recorded
            if key[0] == "blend" and len(key) == 2:
                value = {"weight": recorded.get("weight")}
        data = with_value(data, key, value)
    return data, withheld


def _training_only(keys: dict[str, Any]) -> dict[str, Any]:
    """The same stream as a blend of mappings, without the sources that are only validated on."""
    is_held_out = isinstance(keys.get("validation"), int | float) and not keys.get("validation_sets")
    return {**_as_mappings(keys), "validation": keys["validation"] if is_held_out else None, "validation_sets": None}


def _as_mappings(keys: dict[str, Any]) -> dict[str, Any]:
    def mapping(node: Any) -> dict[str, Any]:
        return dict(node) if isinstance(node, dict) else {"path": node}

    sources = keys.get("blend") or {"train": keys.get("train")}
    if not isinstance(sources, dict) or not {"_target_", OBJECT}.isdisjoint(sources):
        raise ConfigError("data.blend is not a mapping from names to sources.")
    return {
        **keys,
        "train": None,
        "blend": {name: mapping(node) for name, node in sources.items() if node is not None},
        "decontaminate": mapping(keys["decontaminate"]) if keys.get("decontaminate") else None,
    }


def _typed_places(given: dict[str, Any], recorded: dict[str, Any]) -> dict[Key, Any]:
    """Where the command line says that the run's things are now, by their keys in a config of mappings."""
    places, allowed = {}, [*secret_keys(given), *code_keys(given)]
    for key in (leaf for typed in typed_keys() if typed[0] == "data" for leaf in _leaves(given, typed[1:])):
        value = value_at(given, key)
        match key:
            case (name,) if name in _MOVABLE:
                places[key] = value
            case ("train",) | ("train", "path"):
                places["blend", "train", "path"] = value
            case ("blend", name) | ("blend", name, "path"):
                places["blend", name, "path"] = value
            case ("decontaminate",) | ("decontaminate", "path"):
                places["decontaminate", "path"] = value
            case _ if value != value_at(recorded, key) and not any(key[: len(each)] == each for each in allowed):
                raise ConfigError(
                    f"{'.'.join(map(str, ('data', *key)))} cannot go with run=, whose config is recorded. Only give a "
                    "source's storage_options or transform, or say where something has moved, with data.train, "
                    f"+data.blend.NAME.path, data.decontaminate or data.{', data.'.join(_MOVABLE)}."
                )
    return {key: place for key, place in places.items() if place is not None or key[-1] != "path"}


def _leaves(config: dict[str, Any], key: Key) -> Iterator[Key]:
    node = value_at(config, key)
    if key and isinstance(node, dict):
        for name in node:
            yield from _leaves(config, (*key, name))
    else:
        yield key
