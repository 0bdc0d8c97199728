"""The one way to Hugging Face. Only the files that are asked for come, so never a pickle, and never code."""

import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from vla_runtime.errors import DecodeError, first_line

ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?")  # [owner/]name[@revision]
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")  # a model's configuration, tokenizer and processor


class HubError(Exception):
    """Its message is only the cause. The caller knows what the download was for, and so the remedy."""


def download(ref: str, wanted: Sequence[str], unwanted: Sequence[str] = (), *, show_progress: bool = False) -> Path:
    """The folder in the cache that now holds the files which match `wanted` and not `unwanted`."""
    if not (match := ID.fullmatch(ref)):
        raise HubError("it is no Hugging Face id")
    # The base install lacks these.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    name, revision = match.groups()
    try:
        with nullcontext() if show_progress else disable_progress_bars():
            folder = snapshot_download(name, revision=revision, allow_patterns=[*wanted], ignore_patterns=[*unwanted])
    except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
        raise HubError(first_line(error)) from error
    return Path(folder)


def model_folder(ref: str, files: Sequence[str], show_progress: bool = False, what: str = "model") -> Path:
    """`ref` itself if it is a folder, and otherwise the download of these files."""
    if os.path.isdir(folder := os.path.expanduser(ref)):  # noqa: PTH112 (Path.is_dir may raise)
        return Path(folder)
    try:
        return download(ref, files, show_progress=show_progress)
    except HubError as error:
        raise DecodeError(
            f"The {what} {ref!r} is not a folder, and cannot be fetched from Hugging Face ({error}). "
            "Check its name, your access to it and the network."
        ) from error
