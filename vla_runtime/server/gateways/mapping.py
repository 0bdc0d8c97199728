"""Finds a policy's cameras, state and task among a client's keys. Where two readings are possible it takes neither."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from vla_runtime.common.compatibility import check_task
from vla_runtime.contracts import Observation, PolicySpec
from vla_runtime.errors import InputError
from vla_runtime.server.gateways.config import GatewayConfig

WHOLE_STATE = "state"
IDLE_PREFIX = r"(observation[./])?(images?[./])?"  # any other may say something, as goal/ would
TASK_WORDS = r"(^|[./_])(prompts?|task|instructions?|language)(_?(description|text))?($|[./])"
KEYS_SHOWN = 16


@dataclass(frozen=True)
class Reading:
    """What one robot sent, by its own keys. Times run from the oldest to the present."""

    images: Mapping[str, np.ndarray]  # [times, height, width, 3]
    vectors: Mapping[str, np.ndarray]  # [times, values]
    texts: Mapping[str, str]
    others: Collection[str] = ()  # The keys of values that are no single text.


class KeyMap:
    def __init__(self, config: GatewayConfig, policy: PolicySpec) -> None:
        self._config, self._policy = config, policy
        self._has_warned = False

    def observations(self, reading: Reading) -> list[Observation]:
        """The history that the policy reads, then the present."""
        cameras, columns = self._cameras(reading.images), self.state_columns(reading.vectors)
        times, task = self._policy.history_ticks + 1, self._task(reading)
        used = [(key, reading.images[key]) for key in cameras.values()]
        for key, array in used + [(key, reading.vectors[key]) for key in columns]:
            if len(array) != times:
                raise InputError(f"The policy reads {times} consecutive times of {key!r}, and got {len(array)}.")
        for key, array in used:
            if array.dtype != np.uint8 or array.shape[-1] != 3:
                raise InputError(f"{key!r} must be RGB in uint8, and is {array.dtype} {array.shape[1:]}.")
        states = np.empty((times, len(self._policy.state_names)))
        for key, own in columns.items():
            if (width := reading.vectors[key].shape[1]) != len(own):
                raise InputError(f"{key!r} must have {len(own)} values of the policy's state, and has {width}.")
            states[:, own] = reading.vectors[key]
        return [
            Observation(images={name: reading.images[key][at] for name, key in cameras.items()}, state=state, task=task)
            for at, state in enumerate(states)
        ]

    def state_columns(self, keys: Collection[str]) -> dict[str, range]:
        """Each key's place in the state. The order in which keys come says nothing."""
        names, spans = self._policy.state_names, self._config.state
        if spans:
            if missing := [key for key in spans if key not in keys]:
                raise InputError(f"{self._config.name}.state names {missing[0]!r}. The client sent: {_listed(keys)}.")
            return {key: range(span.start, span.end) for key, span in spans.items()}
        if not names:
            return {}
        by_name = {_called(name, keys): range(column, column + 1) for column, name in enumerate(names)}
        whole = {_called(WHOLE_STATE, keys) or _only(keys): range(len(names))}
        ways = [way for way in (by_name, whole) if None not in way and sum(map(len, way.values())) == len(names)]
        if ways and ways[0] == ways[-1]:
            return {key: own for key, own in ways[0].items() if key is not None}
        raise InputError(
            f"The policy's state is {len(names)} values ({_listed(names) if all(names) else 'unnamed'}), and the "
            f"client sent: {_listed(keys)}. Give each key's place under [{self._config.name}.state] in the --config "
            'file, as in "KEY" = { start = 0, end = 7 }.'
        )

    def _cameras(self, keys: Collection[str]) -> dict[str, str]:
        """The policy's name -> the client's key."""
        wanted, renames = self._policy.cameras, self._config.rename_cameras
        renamed, others = {name: key for key, name in renames.items()}, [key for key in keys if key not in renames]
        lone = _only(keys) if len(wanted) == 1 else None
        found = {name: renamed.get(name) or _called(name, others) or lone or "" for name in wanted}
        if not all(key and key in keys for key in found.values()) or len(set(found.values())) < len(found):
            raise InputError(
                f"The policy's cameras are {_listed(wanted)}, and the client's images are: {_listed(keys)}. "
                f'Pair them under [{self._config.name}.rename_cameras] in the --config file, as in "KEY" = "CAMERA".'
            )
        return found

    def _task(self, reading: Reading) -> str:
        config = self._config
        texts = reading.texts
        said = {text for key, text in texts.items() if config.task_key in (None, key) and text.strip()}
        if len(said) > 1:
            raise InputError(f"The client sent several texts: {_listed(texts)}. Name one as {config.name}.task_key.")
        if not said and config.task is not None:
            self._check_default([key for key, text in texts.items() if text.strip()], reading.others)
        if (task := next(iter(said), config.task)) is None:
            raise InputError(
                f"The client sent no task (its texts: {_listed(texts)}). "
                f"Set {config.name}.task, or its task_key, in the --config file."
            )
        check_task(task)
        return task

    def _check_default(self, texts: list[str], others: Collection[str]) -> None:
        """The default task must not silently stand in for one that came under another key, or as another type."""
        name = self._config.name
        if strays := [key for key in (*texts, *others) if re.search(TASK_WORDS, key, re.IGNORECASE)]:
            raise InputError(f"The client's task seems to be {_listed(strays)}. Send one text, under {name}.task_key.")
        if texts and not self._has_warned:
            self._has_warned = True
            warning = "The default task runs, though the client sent text as %s. If that is its task, set %s.task_key."
            logging.getLogger(__name__).warning(warning, _listed(texts), name)


def _called(name: str, keys: Collection[str]) -> str | None:
    """The one key that is `name`, but for a prefix that means nothing."""
    ending = [key for key in keys if name and key.endswith(name)]
    return _only([key for key in ending if re.fullmatch(IDLE_PREFIX, key.removesuffix(name))])


def _only(keys: Collection[str]) -> str | None:
    return next(iter(keys)) if len(keys) == 1 else None


def _listed(keys: Collection[str]) -> str:
    shown = [repr(key[:60]) for key in list(keys)[:KEYS_SHOWN]]
    return ", ".join(shown + ["..."] * (len(keys) > KEYS_SHOWN)) or "none"
