"""CURVE keys. Each side has a folder: its own secret key, and the public keys of those that it trusts."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import zmq
from zmq.utils import z85

from vla_runtime.common.addresses import Address
from vla_runtime.errors import InputError

ENGINE = "engine"
SECRET_FILE = "secret.key"
TRUSTED = "trusted"  # a folder of NAME.pub


@dataclass(frozen=True, repr=False)
class Keys:
    public: bytes
    secret: bytes
    trusted: dict[str, bytes]

    @classmethod
    def read(cls, folder: str | Path, engine: bool) -> "Keys":
        folder = Path(os.path.expanduser(folder))
        if not (folder / SECRET_FILE).is_file():
            inside = f"{ENGINE}, " if engine else "the robot's, "
            raise InputError(
                f"{folder} has no {SECRET_FILE}. Name a folder, {inside}inside the one that `vla keys` made."
            )
        secret = _read_key(folder / SECRET_FILE)
        trusted = {path.stem: _read_key(path) for path in sorted((folder / TRUSTED).glob("*.pub"))}
        if (ENGINE in trusted) == engine or not trusted:
            whose = (
                "the engine's folder, which trusts robots" if engine else "a robot's folder, which trusts the engine"
            )
            raise InputError(f"{folder} is not {whose}. Check --keys.")
        return cls(zmq.curve_public(secret), secret, trusted)

    def callback(self, domain: str, key: bytes) -> bool:
        """The allow-list, as pyzmq's authenticator asks for it."""
        return key in self.trusted.values()


def keys_for(address: Address, folder: str | Path | None, insecure: bool, engine: bool) -> Keys | None:
    if folder is None and not address.is_loopback and not insecure:
        raise InputError(
            f"{address} is not on loopback, so it needs --keys (`vla keys` makes them), "
            "or --insecure on a network that you trust."
        )
    return None if folder is None else Keys.read(folder, engine)


def check_name(name: str) -> None:
    """A robot's name is also that of its key files and of its event log."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,63}", name) or name.lower() == ENGINE:
        raise InputError(
            f"{str(name)[:100]!r} cannot name a robot. Use up to 64 letters, digits, - and _, and not {ENGINE!r}."
        )


def make_keys(out: str | Path, robots: Sequence[str]) -> dict[str, Path]:
    """Adds robots to the folder's engine, or to a new one. No key is ever replaced. Returns each side's folder."""
    folders = {name: Path(os.path.expanduser(out)) / name for name in (ENGINE, *robots)}
    for name in robots:
        check_name(name)
        if folders[name].exists() or (folders[ENGINE] / TRUSTED / f"{name}.pub").exists():
            raise InputError(f"{out} already has keys for {name!r}. Choose another name.")
    if not (engine_secret := folders[ENGINE] / SECRET_FILE).exists():
        _write_key(engine_secret, zmq.curve_keypair()[1])
    for name in dict.fromkeys(robots):
        public, secret = zmq.curve_keypair()
        _write_key(folders[name] / SECRET_FILE, secret)
        _write_key(folders[name] / TRUSTED / f"{ENGINE}.pub", zmq.curve_public(_read_key(engine_secret)))
        _write_key(folders[ENGINE] / TRUSTED / f"{name}.pub", public)
    return folders


def _write_key(path: Path, key: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(b"vla-key 1 " + key + b"\n")


def _read_key(path: Path) -> bytes:
    try:
        *header, key = path.read_text("utf-8-sig").split()
        if header == ["vla-key", "1"] and len(z85.decode(key.encode())) == 32:
            return key.encode()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception:  # z85 raises several kinds
        pass
    raise InputError(f"{path} is not a key of version 1 from `vla keys`.")
