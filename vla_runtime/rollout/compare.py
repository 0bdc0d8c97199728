"""Two rollouts' reports side by side, and whether their success differs by more than chance."""

import json
import os
from pathlib import Path
from typing import Any

from vla_runtime.errors import InputError
from vla_runtime.rollout import proportions
from vla_runtime.rollout.report import FORMAT_VERSION, headlines, success_figures

MAX_REPORT_BYTES = 2**28
SIGNIFICANCE = 0.05
UNSET: tuple[object, ...] = (None, {})  # a setting that one release writes and another does not


def compare_runs(a: str | Path, b: str | Path) -> dict[str, Any]:
    """Each is a rollout's folder or its report.json. Differences are b less a."""
    first, second = _read(a), _read(b)
    settings = {
        key: [one["settings"].get(key) for one in (first, second)] for key in first["settings"] | second["settings"]
    }
    if None in settings.get("backend", ()):  # The first release names no back end, so nothing is known to differ.
        del settings["backend"]
    judged = None not in (first["success_rate"], second["success_rate"])
    return {
        "format_version": FORMAT_VERSION,
        "a": {key: value for key, value in first.items() if key != "by_episode"},
        "b": {key: value for key, value in second.items() if key != "by_episode"},
        "differing_settings": {
            key: [x, y] for key, (x, y) in settings.items() if x != y and not (x in UNSET and y in UNSET)
        },
        "same_actions": first["actions_sha256"] == second["actions_sha256"],
        "success": _success(_wins(first), _wins(second)) if judged else None,
    }


def _wins(report: dict[str, Any]) -> dict[int, bool]:
    return {episode["seed"]: episode["outcome"] == "success" for episode in report["by_episode"]}


def _success(wins_a: dict[int, bool], wins_b: dict[int, bool]) -> dict[str, Any]:
    """Paired if one run has all of the other's seeds, and then over those alone: a run may have been cut short."""
    seeds = sorted(wins_a.keys() & wins_b.keys())
    paired = len(seeds) == min(len(wins_a), len(wins_b))
    first, second = ([wins[seed] for seed in (seeds if paired else wins)] for wins in (wins_a, wins_b))
    only_a = [seed for seed in seeds if wins_a[seed] > wins_b[seed]]
    only_b = [seed for seed in seeds if wins_b[seed] > wins_a[seed]]
    if paired:
        p_value = proportions.paired_p_value(len(only_a), len(only_b))
    else:
        p_value = proportions.unpaired_p_value(first, second)
    difference = sum(second) / len(second) - sum(first) / len(first)
    return {
        "difference": difference,
        "interval": list(proportions.difference_interval(first, second, paired)),
        "p_value": p_value,
        "better": None if p_value >= SIGNIFICANCE else "b" if difference > 0 else "a",
        "paired_seeds": len(seeds) if paired else 0,
        "only_a": only_a,
        "only_b": only_b,
    }


def _read(run: str | Path) -> dict[str, Any]:
    path = Path(os.path.expanduser(run))
    try:
        path = path / "report.json" if path.is_dir() else path
        with path.open("rb") as opened:
            data = opened.read(MAX_REPORT_BYTES + 1)
        if len(data) <= MAX_REPORT_BYTES:
            report: dict[str, Any] = json.loads(data)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a rollout's folder or report.json.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Give a rollout's folder or report.json.") from error
    if len(data) > MAX_REPORT_BYTES:
        raise InputError(f"{path} is over {MAX_REPORT_BYTES // 2**20} MiB, so it is no report.")
    try:
        return _completed(report, path)
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} is not a report of `vla rollout` ({type(error).__name__}: {error}).") from error


def _completed(report: dict[str, Any], path: Path) -> dict[str, Any]:
    """Earlier releases wrote no interval. Reads all that is used later, so that a flaw shows here."""
    if (version := report["format_version"]) != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {version!r}, and this release reads {FORMAT_VERSION}.")
    if not (outcomes := [episode["outcome"] for episode in report["by_episode"]]):
        raise InputError(f"{path} holds no finished episode.")
    if sum(isinstance(seed, int) for seed in _wins(report)) != len(outcomes):
        raise ValueError("each episode needs a seed of its own")
    report |= success_figures(outcomes) | {"episodes": len(outcomes), "file": str(path)}
    report |= {"settings": dict(report["settings"]), "actions_sha256": str(report["actions_sha256"])}
    headlines(report)
    return report
