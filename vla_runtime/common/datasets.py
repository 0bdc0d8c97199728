"""What every reader of a LeRobotDataset needs: finding it, its features' names, and clear errors. Needs no torch."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vla_runtime.common.checkpoints import read_json
from vla_runtime.errors import InputError, first_line

ACTION = "action"
STATE = "observation.state"
SCENE = "observation.environment_state"


def locate(dataset: str) -> Path | str:
    """A dataset's folder, or a Hugging Face id."""
    folder = Path(os.path.expanduser(dataset))
    if not dataset or not os.path.exists(folder):  # noqa: PTH110 (Path.exists may raise)
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", dataset):
            return dataset
        raise InputError(f"There is no folder {dataset!r}. Name a LeRobotDataset's folder, or its Hugging Face id.")
    if not (info := read_json(folder / "meta/info.json")):
        raise InputError(f"{dataset} has no meta/info.json. Name the folder of a LeRobotDataset.")
    if (version := str(info.get("codebase_version"))).startswith(("v1", "v2")):
        raise InputError(_conversion(version, "--repo-id=local/dataset --root=THE_COPY"))
    return folder.resolve()


def local_places(trained_on: dict[str, Any]) -> list[Path]:
    """Where LeRobot keeps a dataset: at its root, as it was recorded here, or as snapshots from the Hub."""
    hub_home = os.environ.get("HF_HOME", "~/.cache/huggingface")
    home = Path(os.path.expanduser(os.environ.get("HF_LEROBOT_HOME", f"{hub_home}/lerobot")))
    places = [Path(os.path.expanduser(trained_on["root"]))] if trained_on.get("root") else []
    if name := trained_on.get("repo_id"):
        snapshots = (home / "hub" / f"datasets--{name.replace('/', '--')}").glob("snapshots/*")
        places += [home / name, *sorted(snapshots, key=os.path.getmtime, reverse=True)]
    return places


def repo_and_root(source: Path | str) -> tuple[str, Path | None]:
    """The first two arguments of LeRobot's classes, for what `locate` gave."""
    # LeRobot fills gaps in a folder from the hub. An absolute path is no valid id, so nobody's files can land there.
    return (str(source), source) if isinstance(source, Path) else (source, None)


@contextmanager
def reading(source: Path | str) -> Iterator[None]:
    """Turns whatever LeRobot raises into an InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # LeRobot passes on what the hub's client, Arrow and the video decoders raise.
        if type(error).__name__ == "BackwardCompatibilityError" and isinstance(source, str):
            raise InputError(_conversion("v2", f"--repo-id={source}")) from error
        cause = first_line(error)
        if isinstance(source, str):
            raise InputError(
                f"There is no folder {source}, and LeRobot could not get it from Hugging Face ({cause}). "
                "Check the name; a private dataset needs `hf auth login`."
            ) from error
        if type(error).__name__ == "HFValidationError":  # LeRobot has turned to the hub.
            cause = "some of its files are missing"
        raise InputError(f"LeRobot cannot read {source}: {cause}. Is it whole, and was it finalised?") from error


def camera_name(key: str) -> str:
    """What a robot calls the camera that LeRobot keeps under this key."""
    return key.removeprefix("observation.images.").removeprefix("observation.")


def camera_keys(meta: Any) -> dict[str, str]:
    """The robot's name for each camera -> its key in a LeRobotDatasetMetadata. Depth maps are left out."""
    keys = [key for key in meta.camera_keys if key not in meta.depth_keys]
    cameras = {camera_name(key): key for key in keys}
    if len(cameras) < len(keys):
        raise InputError(f"Two of the dataset's cameras have one name: {', '.join(keys)}. Rename one.")
    return cameras


def picture(image: Any) -> Any:
    """LeRobot's tensor, [channels, height, width], in bytes or from 0 to 1 -> a uint8 tensor, [height, width, 3]."""
    pixels = (image * 255).round().byte() if image.is_floating_point() else image
    return pixels[:3].expand(3, -1, -1).permute(1, 2, 0)


def value_names(names: Any, width: int) -> tuple[str, ...]:
    """From a feature's `names`. Empty, unless each of its values has one of its own."""
    if isinstance(names, dict):  # They come in groups, as in {"motors": [...]}.
        names = [name for group in names.values() if isinstance(group, list) for name in group]
    usable = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return tuple(names) if usable and len(names) == len(set(names)) == width else ()


def feature_names(feature: dict[str, Any] | None) -> list[str]:
    """A name for each of the feature's values. They are all "", unless each has one of its own."""
    if feature is None:
        return []
    width = math.prod(feature["shape"])
    return list(value_names(feature.get("names"), width)) or [""] * width


def _conversion(version: str, arguments: str) -> str:
    return (
        f"The dataset has LeRobot's format {version}, and LeRobot reads only v3. For v2.1, convert a copy:\n"
        f"python -m lerobot.scripts.convert_dataset_v21_to_v30 {arguments} --push-to-hub=false"
    )
