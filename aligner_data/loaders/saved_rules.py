"""Opening a run's data again under the rules that a saved state began with."""

from dataclasses import replace

from aligner_data.config import DataConfig
from aligner_data.config.resolve import RESOLVED_KEYS, resolve
from aligner_data.errors import ResumeError
from aligner_data.loaders.run import Run
from aligner_data.order.state import DataState
from aligner_data.order.timeline import Timeline


def under_rules_of(run: Run, state: DataState) -> Run:
    """`run` if the state has its rules, and otherwise the same config, opened again under the state's."""
    corpus = run.corpus
    if not _other_values(resolve(corpus.given, corpus.facts, Timeline(state).settings_in_force), corpus.config):
        return run
    reopened = Run(corpus.given, run.topology, run.collate_fn, state=state)
    if run.config.equal_micro_batches != corpus.config.equal_micro_batches:
        reopened.use_unequal_micro_batches()
    for epochs, steps in run.steps_read.items():
        if (now := reopened.total_steps(epochs)) != steps:
            keys = [f"rules_version={state.rules_version}", *values_unlike(reopened, state.rules_version)]
            raise ResumeError(
                f"This program has read that {epochs} epoch{'s have' if epochs > 1 else ' has'} {steps} steps, but "
                f"under the saved run's rules there are {now}, so a learning-rate schedule would be wrong. Restore "
                f"the state before you read a number of steps, or set data.{' and data.'.join(keys)}."
            )
    return reopened


def values_unlike(run: Run, rules_version: int) -> list[str]:
    """As `key=value`, the unset keys to which a new run under that version would give other values."""
    corpus = run.corpus
    return _other_values(corpus.config, resolve(replace(corpus.given, rules_version=rules_version), corpus.facts))


def _other_values(config: DataConfig, other: DataConfig) -> list[str]:
    return [f"{key}={value}" for key in RESOLVED_KEYS if (value := getattr(config, key)) != getattr(other, key)]
