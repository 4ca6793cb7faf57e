"""From the units that people plan a mix in to each source's share of the samples."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from aligner_data.config import DataConfig
from aligner_data.config.sources import SourceSpec
from aligner_data.order.turn import Sizing, draws_in_epoch

_RESOLUTION = 10**12  # of a share under `weight_by`. Exact shares would have thousands of digits in a large blend.

Weights = dict[str, Fraction]


def drawn_sources(config: DataConfig, specs: Sequence[SourceSpec]) -> list[str]:
    """The sources that have a weight in any phase. It needs no row, so that the filters can depend on it."""
    phases = sample_weights(config, specs, {spec.name: {config.weight_by: 1, "samples": 1} for spec in specs})
    return [spec.name for spec in specs if any(weights.get(spec.name) for _, weights in phases)]


def sample_weights(
    config: DataConfig, specs: Sequence[SourceSpec], totals: Mapping[str, Mapping[str, int]]
) -> list[tuple[int, Weights]]:
    """(consumed samples, each source's weight in samples) for each phase, from 0 on.

    `totals` has the samples, tokens and loss tokens that each source has to train on.
    """
    phases = [
        (int(start), {str(name): Fraction(str(weight)) for name, weight in weights.items()})
        for start, weights in config.weight_schedule or ()
    ]
    starts_with_own = not phases or phases[0][0] > 0
    if starts_with_own and specs[0].weight is not None:
        phases.insert(0, (0, {spec.name: spec.weight or Fraction(0) for spec in specs}))
    if config.weight_by != "samples":
        means = {name: Fraction(each[config.weight_by], each["samples"]) for name, each in totals.items()}
        phases = [(start, _per_sample(weights, means)) for start, weights in phases]
    if starts_with_own and specs[0].weight is None:
        phases.insert(0, (0, {spec.name: Fraction(draws_of(spec, totals[spec.name]["samples"])) for spec in specs}))
    return phases


def sizing_of(config: DataConfig, specs: Sequence[SourceSpec], drawn: Sequence[str]) -> Sizing:
    """What would follow if the sources had other sizes."""
    passes = {spec.name: Fraction(1 if spec.passes is None else spec.passes) for spec in specs}
    has_weights = config.weight_schedule or (specs[0].weight is not None and len(drawn) > 1)
    return Sizing(None if has_weights else passes, has_fixed_epoch=config.samples_per_epoch is not None)


def draws_of(spec: SourceSpec, samples: int) -> int:
    """The source's draws in an epoch, in a blend without weights."""
    return samples if spec.passes is None else draws_in_epoch(samples, spec.passes)


def _per_sample(weights: Weights, mean_lengths: Mapping[str, Fraction]) -> Weights:
    rates = {name: weight / mean_lengths[name] for name, weight in weights.items() if weight}
    total = sum(rates.values())
    return {name: Fraction(max(1, round(rate / total * _RESOLUTION))) for name, rate in rates.items()}
