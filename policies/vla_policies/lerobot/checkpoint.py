"""A checkpoint in LeRobot's format: what it expects, and what would stop it from loading. Needs no torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from typing_extensions import Self

from vla_policies.lerobot.layout import Wiring, read_spec, read_wiring
from vla_policies.lerobot.options import Reading
from vla_policies.lerobot.references import check_no_code, check_references, resolved
from vla_policies.lerobot.releases import runs_as_04
from vla_policies.lerobot.saved import ACTION, KNOWN_TYPES, Saved, name_of
from vla_policies.lerobot.statistics import NORMALISERS, Statistics, check_statistics, read_statistics
from vla_policies.reading import noting
from vla_policies.tensors import ONE_RUN, weight_files
from vla_runtime.common.checkpoints import MissingWeights
from vla_runtime.contracts import PolicySpec
from vla_runtime.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    saved: Saved
    options: Reading
    wiring: Wiring
    spec: PolicySpec
    statistics_by_step: Mapping[str, Statistics]
    as_04: bool | None  # whether its inputs are made as in LeRobot 0.4; None if its files do not say
    problems: tuple[InputError, ...]

    @classmethod
    def read(cls, folder: Path, options: Reading, without_steps: Collection[str] = ()) -> Self:
        """Raises only if it cannot be described. `without_steps` are processor steps that will not be run."""
        saved, problems = Saved.read(folder), list[InputError]()
        kept = {
            file: [step for step in steps if name_of(step) not in without_steps]
            for file, steps in saved.pipelines.items()
        }
        saved = resolved(replace(saved, pipelines=kept), options)
        by_step = None
        with noting(problems):
            weight_files(folder)
        with noting(problems):
            by_step = read_statistics(saved, options.statistics)
        wiring = read_wiring(saved, (by_step or {}).get(NORMALISERS[0], {}), options)
        spec = read_spec(saved, wiring, options)
        widths = {key: part.stop - part.start for key, part in wiring.vectors.items()}
        widths = {ACTION: saved.features[ACTION].shape[0]} | widths | dict.fromkeys(wiring.cameras, 3)
        if by_step is not None:
            with noting(problems):
                check_statistics(saved, by_step, widths)
        with noting(problems):
            _check_padding(saved, spec)
        with noting(problems):
            _check_relative_actions(saved)
        with noting(problems):
            check_references(saved)
        if not options.trust_remote_code:
            with noting(problems):
                check_no_code(saved)
        return cls(
            saved=saved,
            options=options,
            wiring=wiring,
            spec=spec,
            statistics_by_step=by_step or {},
            as_04=runs_as_04(saved, options.as_lerobot_04),
            problems=tuple(problems),
        )

    @property
    def statistics(self) -> Statistics:
        """The inputs' as the preprocessor has them, and the action's as the postprocessor has."""
        before, after = (self.statistics_by_step.get(step, {}) for step in NORMALISERS)
        return before | {key: values for key, values in after.items() if key == ACTION}

    def check(self) -> None:
        if self.problems:
            raise self.problems[0]

    def before_download(self) -> Self:
        """The same, with missing weights as no problem."""
        return replace(self, problems=tuple(own for own in self.problems if not isinstance(own, MissingWeights)))


def _check_padding(saved: Saved, spec: PolicySpec) -> None:
    for key, names in (("max_action_dim", spec.action_names), ("max_state_dim", spec.state_names)):
        if len(names) > (most := saved.count(key, default=len(names))):
            raise InputError(f"{saved.folder} has {len(names)} values where its {key} is {most}. {ONE_RUN}")


def _check_relative_actions(saved: Saved) -> None:
    relative, absolute = (saved.settings(f"{kind}_actions_processor") for kind in ("relative", "absolute"))
    if saved.type in KNOWN_TYPES and bool(relative.get("enabled")) != bool(absolute.get("enabled")):
        raise InputError(f"The processors of {saved.folder} disagree on whether its actions are relative. {ONE_RUN}")
