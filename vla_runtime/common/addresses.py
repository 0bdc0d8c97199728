"""Network addresses as people type them."""

import ipaddress
import re
from typing import NamedTuple

from vla_runtime.errors import InputError


class Address(NamedTuple):
    host: str
    port: int  # 0 asks for a free one

    @classmethod
    def parse(cls, text: str, scheme: str) -> "Address":
        """`HOST:PORT`, with or without `scheme://`. A port alone is on loopback, and the host * is every address."""
        pattern = rf"(?:{scheme}://)?(?:(\[[0-9a-f:.]+\]|[\w.*-]*):)?([0-9]{{1,5}}|\*)/?"
        match = re.fullmatch(pattern, str(text).strip().lower(), re.ASCII)
        if match is None or (port := 0 if match[2] == "*" else int(match[2])) > 65535:
            raise InputError(f"{text!r} is not an address. Write HOST:PORT, as in {scheme}://127.0.0.1:8000.")
        host = (match[1] or "localhost").strip("[]")
        return cls({"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(host, host), port)

    @property
    def is_loopback(self) -> bool:
        """A name is not taken for loopback: what it leads to may change."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
