"""Formats and patterns, narrowed to the strings that validators in JavaScript and in Python both accept."""

import math
import re
from typing import Any

# llguidance's own dates have a year 0, a 29 February in every year and leap seconds, which readers refuse.
YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({YEAR}-{DAY}|([0-9]{{2}}{BY_FOUR}|{BY_FOUR}00)-02-29)"
CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
TIME = f"{CLOCK}:[0-5][0-9]([.][0-9]{{1,6}})?(Z|[+-]{CLOCK})"
NARROWER_FORMATS: dict[str, dict[str, Any]] = {
    "date": {"pattern": f"^{DATE}$"},
    "date-time": {"pattern": f"^{DATE}T{TIME}$"},
    "hostname": {"format": "hostname", "maxLength": 253},
    "time": {"pattern": f"^{TIME}$"},
}
FORMATS = sorted({*NARROWER_FORMATS, "duration", "email", "ipv4", "ipv6", "uri", "uuid"})

# For \d, \s and \w: what is in the class for both languages, and what may be in it for either.
CLASSES = {
    "d": ("0-9", r"\p{Nd}"),
    "s": (r"\t-\r\x20\xa0\u2000-\u200a\u2028\u2029\u3000", r"\p{White_Space}\x1c-\x1f\ufeff"),
    "w": ("0-9A-Za-z_", r"0-9A-Za-z_\x80-\U0010ffff"),
}


def narrow_pattern(pattern: str) -> str:
    def rewrite(match: re.Match[str], is_negated: bool = False) -> str:
        piece = match[0]
        if piece.startswith("["):
            return re.sub(r"(?s)\\.", lambda escape: rewrite(escape, piece.startswith("[^")), piece)
        if piece[1].lower() not in CLASSES:
            return piece
        is_complement = piece[1].isupper()
        members = CLASSES[piece[1].lower()][is_complement != is_negated]
        return f"[^{members}]" if is_complement else f"[{members}]"  # llguidance's classes may be nested.

    return re.sub(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]?", rewrite, pattern)


def fixed_by_pattern(pattern: str) -> float:
    """A generous count. Its characters count as often as its repetitions could ask for them."""
    repeats = re.findall(r"([)}*+?]?)\{\s*([0-9]{1,9})", pattern)
    characters = len(pattern) + sum(float(count) for after, count in repeats if not after)
    return float(characters * math.prod(max(float(count), 1) for after, count in repeats if after))
