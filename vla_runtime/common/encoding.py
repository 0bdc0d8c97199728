"""Text, however it was saved or typed."""

import json
import os
import re
from pathlib import Path

from vla_runtime.errors import InputError


def read_text(file: str | Path, most_bytes: int) -> str:
    """With any byte order mark, and any line endings, which all become \\n. `most_bytes` is whole MiB."""
    try:
        with Path(os.path.expanduser(file)).open("rb") as opened:
            data = opened.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise InputError(f"{file} is over the limit of {most_bytes // 2**20} MiB. Is it the right file?")
        text = data.decode(json.detect_encoding(data))  # which knows every byte order mark
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{file} is not UTF-8 ({error}). Save it as that.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """For a terminal, which would obey the escape sequences and line ends in another's text."""
    return "".join(character if character.isprintable() else " " for character in text)


def is_utf8(text: str) -> bool:
    """Python keeps the bytes of an argument that it could not decode as lone surrogates."""
    return re.search("[\ud800-\udfff]", text) is None
