"""`aligner-data find`: the steps that held a row."""

import json
import logging

from omegaconf import DictConfig

from aligner_data.cli import app
from aligner_data.cli.terminal import printable
from aligner_data.errors import ConfigError, ResumeError, suggest

logger = logging.getLogger("aligner_data")


def main() -> None:
    """Find a row in a run's steps so far, or in the steps that a config would run."""
    app.run(_find)


def _find(config: DictConfig) -> None:
    # `--cfg job` and a misspelt key should not wait for these.
    from aligner_data.cli.launches import is_skipped, launches_of, required, steps_so_far
    from aligner_data.inspection import drawn_sources, find_row

    required(config, "row", "0")
    launches, trained = launches_of(config), steps_so_far(config)
    known = sorted({name for launch in launches for name in drawn_sources(launch.state)})
    if len(known) > 1:
        required(config, "source", known[0])
    source = known[0] if config.source is None else config.source
    if source not in known:
        raise ConfigError(f"source={source} is not a source that the run trains on. {suggest(source, known)}")

    by_part: dict[int, set[int]] = {}
    reason, refusals, answered = None, {}, False
    for launch in launches:
        if source not in drawn_sources(launch.state):
            continue
        end = launch.last_step if trained is None else max(launch.state["step"], min(trained, launch.last_step))
        try:
            found = find_row(launch.data, launch.state, source, config.row, end)
        except ResumeError as error:
            refusals[launch.state["step"] + 1, end] = error
            continue
        answered = True
        if isinstance(found, str):
            reason = found
        else:
            for part, own in found.items():
                by_part.setdefault(part, set()).update(step for step in own if not is_skipped(launch, step))
    if not answered:
        raise list(refusals.values())[-1]
    for first, last in refusals:
        logger.warning("Steps %d to %d are left out: they read another version of source %s.", first, last, source)

    steps = set().union(*by_part.values())
    parts = {part: sorted(own) for part, own in sorted(by_part.items())} if by_part.keys() - {0} else {}
    if config.format == "json":
        remarks = {"parts": parts, "reason": reason, "steps_not_searched": list(refusals)}
        print(json.dumps({"steps": sorted(steps), **{key: value for key, value in remarks.items() if value}}))
        return
    last = launches[-1].last_step if trained is None else trained
    listed = ", ".join(map(str, sorted(steps))) or "none"
    print(printable(f"Steps up to {last} that hold row {config.row} of source {source}: {listed}."))
    for part, own_steps in parts.items():
        print(f"  Part {part}: {', '.join(map(str, own_steps)) or 'none'}.")
    if reason:
        print(printable(reason))
