"""`aligner-data find`: the steps that held a row."""

import json

from omegaconf import DictConfig

from aligner_data.cli import app
from aligner_data.cli.launches import steps_so_far, stretches_of
from aligner_data.cli.terminal import printable
from aligner_data.errors import ConfigError, ResumeError, suggest
from aligner_data.inspection import SourceVersion, deciding_sources
from aligner_data.order.timeline import Timeline


def run(config: DictConfig) -> None:
    """Find a row in a run's steps so far, or in the steps that the config would run."""
    app.required(config, "row", 0)
    stretches, trained = stretches_of(config), steps_so_far(config)
    known = sorted({name for stretch in stretches for name in Timeline(stretch.state).drawn_sources})
    if len(known) > 1:
        app.required(config, "source", known[0])
    source = known[0] if config.source is None else config.source
    if source not in known:
        raise ConfigError(f"source={source} is not a source that the run trains on. {suggest(source, known)}")

    by_part: dict[int, set[int]] = {}
    reason, refusals, answered, row = None, {}, False, None
    # The row's number is that of the newest version that can be opened. Older ones are searched for the same content.
    for stretch in reversed(stretches):
        state = stretch.state
        if source not in Timeline(state).drawn_sources:
            continue
        end = stretch.last_step if trained is None else max(state.step, min(trained, stretch.last_step))
        try:
            courses = list(stretch.courses(stretch.run(), end)) if stretch.exclusions else [(state, end)]
            version = SourceVersion(stretch.open(deciding_sources(state, source)), state, source)
            row = row or version.row(config.row)
            number = version.number_of(row)
            found = {} if number is None else version.steps_holding(number, courses)
        except ResumeError as error:
            refusals[state.step + 1, end] = error
            continue
        answered = True
        if isinstance(found, str):
            reason = reason or found
        else:
            for part, own in found.items():
                by_part.setdefault(part, set()).update(step for step in own if not stretch.is_skipped(step))
    if not answered:
        raise next(iter(refusals.values()))

    steps = set().union(*by_part.values())
    parts = {part: sorted(own) for part, own in sorted(by_part.items())} if by_part.keys() - {0} else {}
    if config.format == "json":
        remarks = {"parts": parts, "reason": reason, "steps_not_searched": sorted(refusals)}
        print(json.dumps({"steps": sorted(steps), **{key: value for key, value in remarks.items() if value}}))
        return
    last = stretches[-1].last_step if trained is None else trained
    listed = ", ".join(map(str, sorted(steps))) or "none"
    print(printable(f"Steps up to {last} that hold row {config.row} of source {source}: {listed}."))
    for part, own_steps in parts.items():
        print(f"  Part {part}: {', '.join(map(str, own_steps)) or 'none'}.")
    for first, last in sorted(refusals):
        print(printable(f"Steps {first} to {last} were not searched: they read another version of source {source}."))
    if reason:
        print(printable(reason))
