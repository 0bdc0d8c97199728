"""Finds a policy checkpoint's folder, and the family that reads it. Needs no torch."""

import glob
import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from vla_runtime.common import hub, plugins
from vla_runtime.contracts import AnyPolicy, PolicySpec
from vla_runtime.errors import InputError

FAMILIES = "vla_runtime.families"
MANIFEST = "vla_policy.json"
TASKS = "vla_tasks.txt"  # It lists the tasks that a planner may choose. It changes no action, so it is in no digest.
MAX_JSON_BYTES = 64 * 2**20
OPENPI_STATISTICS = "norm_stats.json"
JAX_INDEX = "_METADATA"  # Orbax writes it beside the weights, in a folder named params.
SMALL_FILES = [*hub.SMALL_FILES, "*.yaml", "*policy_p*processor*.safetensors", f"*params/{JAX_INDEX}"]
WEIGHT_FILES = "*.safetensors"  # never pickles, and never code
TRAINING_STATE = "*training_state/*"
NESTED = ["checkpoints/*", TRAINING_STATE]
DIGESTED_SUFFIXES = (".safetensors", ".json", ".yaml", ".model", ".jinja", ".txt")
CHECKPOINT_PLACES = (
    ".",
    "pretrained_model",
    "last/pretrained_model",
    "checkpoints/last/pretrained_model",
    "model_last",
)


class MissingWeights(InputError):
    """No problem in a checkpoint whose weights were left on the hub."""


@dataclass(frozen=True)
class Location:
    ref: str
    folder: Path
    downloaded_to: Path | None = None  # the top of its repository in the cache, if it is from Hugging Face

    def fetch_weights(self) -> None:
        """Only this checkpoint's: a published run may hold every step's, and the optimiser's."""
        if self.downloaded_to == self.folder:
            _download(self.ref, [WEIGHT_FILES], NESTED, show_progress=True)
        elif self.downloaded_to is not None:
            inside = glob.escape(self.folder.relative_to(self.downloaded_to).as_posix())
            _download(self.ref, [f"{inside}/{WEIGHT_FILES}"], [], show_progress=True)


@dataclass(frozen=True, kw_only=True)
class Description:
    """What `vla inspect` says of a checkpoint."""

    kind: str  # such as "LeRobot act"
    spec: PolicySpec
    facts: Mapping[str, str] = field(default_factory=dict)
    speed: tuple[str, ...] = ()  # what will speed it up, a sentence each
    options: tuple[str, ...] = ()  # the keys of --policy-option
    problems: tuple[InputError, ...] = ()  # what would stop it from loading, with the remedy


class Family(Protocol):
    """A module, registered under FAMILIES. Users' options are keyword parameters.

    A family may also have `rehearse(folder, **options)`, which is `load` without the weights, and
    `check_weights(folder)`, which raises what `load` would raise about their values. `describe` imports no torch.
    """

    def recognises(self, folder: Path) -> bool: ...

    def describe(self, folder: Path, **options: Any) -> Description: ...

    def load(self, folder: Path, **options: Any) -> AnyPolicy: ...


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES // 2**20} MiB")
        table = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    if not isinstance(table, dict):
        raise InputError(f"Cannot read {path}: it holds no JSON object.")
    return table


def digest(folder: Path) -> str:
    """Of the files that a policy is read from, wherever the folder lies."""
    whole = hashlib.sha256()
    for path in [*sorted(folder.iterdir()), *openpi_statistics(folder)]:
        if path.suffix in DIGESTED_SUFFIXES and path.name != TASKS and path.is_file():
            with path.open("rb") as file:
                whole.update(
                    os.fsencode(path.relative_to(folder).as_posix()) + hashlib.file_digest(file, "sha256").digest()
                )
    return whole.hexdigest()


def openpi_statistics(folder: Path) -> list[Path]:
    """openpi keeps a set for each robot or dataset, in a folder of that name, which may hold slashes."""
    return sorted((folder / "assets").glob(f"**/{OPENPI_STATISTICS}"))


def is_jax_checkpoint(folder: Path) -> bool:
    """It is true of the params folder too, which is what openpi's configurations name."""
    return (folder / "params").is_dir() or (folder / JAX_INDEX).is_file()


def is_openpi_run(folder: Path) -> bool:
    """Whether one of openpi's trainers saved it. They write no config.json."""
    has_torch_state = (folder / "metadata.pt").is_file() and (folder / "model.safetensors").is_file()
    return has_torch_state or is_jax_checkpoint(folder) or bool(openpi_statistics(folder))


def is_checkpoint(ref: str) -> bool:
    """As against a registered name, or module:factory."""
    if not ref or plugins.is_named("policy", ref):
        return False
    return os.path.exists(os.path.expanduser(ref)) or "/" in ref  # noqa: PTH110 (Path.exists may raise)


def locate(ref: str) -> Location:
    """A folder, a training run's last checkpoint, or the small files of `owner/name[@revision]`."""
    folder = Path(os.path.expanduser(ref))
    if os.path.isfile(folder):  # noqa: PTH113
        raise InputError(f"{ref} is a file. Name the checkpoint's folder.")
    if os.path.isdir(folder):  # noqa: PTH112
        return Location(ref, _checkpoint_in(folder, ref))
    top = _download(ref, SMALL_FILES, NESTED)
    if not _holds_checkpoint(top) and not is_openpi_run(top):
        _download(ref, SMALL_FILES, [TRAINING_STATE])
    return Location(ref, _checkpoint_in(top, ref), downloaded_to=top)


def family_of(folder: Path) -> Family:
    """Only installed families are asked: a checkpoint must not be able to name code to run."""
    families = plugins.installed(FAMILIES)
    for entry in sorted(families, key=lambda entry: entry.name):
        family: Family = entry.load()
        if family.recognises(folder):
            return family
    if manifest := read_json(folder / MANIFEST):
        raise InputError(f"{folder} is of the family {manifest.get('family')!r}, which is not installed.")
    model_type = read_json(folder / "config.json").get("model_type")
    raise InputError(
        f"{folder} is of no known family ({', '.join(sorted(families.names))})."
        + (f" A {model_type} model needs a {MANIFEST} that names its prompt and codec." if model_type else "")
    )


def describe_before_weights(location: Location, options: Mapping[str, Any] | None) -> Description:
    """`vla inspect` prints its problems, and the loader heeds them before a large download."""
    family = family_of(location.folder)
    arguments = f"policy {location.ref!r}", [location.folder], options, dict[str, Any]()
    description: Description = plugins.call(family.describe, *arguments)
    problems = list(description.problems)
    if location.downloaded_to:
        problems = [problem for problem in problems if not isinstance(problem, MissingWeights)]
    if not problems and hasattr(family, "rehearse"):
        try:
            plugins.call(family.rehearse, *arguments)
        except InputError as error:
            problems.append(error)
    return replace(description, problems=tuple(problems))


def describe_with_weights(location: Location, options: Mapping[str, Any] | None) -> Description:
    """The same verdict, and one on the weights too if they are on this machine."""
    description = describe_before_weights(location, options)
    family = family_of(location.folder)
    if description.problems or not hasattr(family, "check_weights"):
        return description
    try:
        with suppress(MissingWeights):
            family.check_weights(location.folder)
    except InputError as error:
        return replace(description, problems=(error,))
    return description


def _checkpoint_in(folder: Path, ref: str) -> Path:
    # A copy of a run often loses the link named last.
    steps = [path for pattern in ("*", "checkpoints/*") for path in folder.glob(pattern) if path.name.isdecimal()]
    steps.sort(key=lambda path: -int(path.name))
    numbered = [path / "pretrained_model" for path in steps]
    for place in filter(_holds_checkpoint, [*(folder / name for name in CHECKPOINT_PLACES), *numbered]):
        return place
    for place in filter(is_openpi_run, [folder, *steps]):
        return place
    raise InputError(
        f"{ref} has no {MANIFEST} and no config.json. Name a checkpoint's folder, or a training run that has saved one."
    )


def _holds_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / "config.json").is_file()


def _download(ref: str, wanted: list[str], unwanted: list[str], show_progress: bool = False) -> Path:
    if "/" not in ref.partition("@")[0] or not hub.ID.fullmatch(ref):
        raise InputError(f"There is no folder {ref}.")
    try:
        return hub.download(ref, wanted, unwanted, show_progress=show_progress)
    except ImportError:
        raise InputError(f'There is no folder {ref}, and a download needs: pip install ".[engine]"') from None
    except hub.HubError as error:
        raise InputError(
            f"There is no folder {ref}, and Hugging Face gave no such model ({error}). "
            "Check the name; a private or gated model needs `hf auth login`."
        ) from error
