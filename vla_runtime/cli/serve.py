"""vla serve"""

import argparse
import contextlib
import copy
import json
import logging
import sys
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.errors import InputError

# With several policies or models, two values of one of these were surely meant for one each.
FOR_EACH = {
    "policy": {"policy_options", "speculation", "max_batch", *shared.MODEL_OPTIONS},
    "model": {"draft", "kv_cache_mb", "disable_speculation_above", "speculation", "max_batch", *shared.MODEL_OPTIONS},
}


class Single(argparse.Action):
    """An option with one value. The last one counts, and `overridden` notes that another was given."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        options = vars(namespace)
        if options.get(self.dest, values) != values:
            options.setdefault("overridden", {})[option_string] = self.dest
        options[self.dest] = values


class SingleEntry(shared.Entry):
    """The same, for each key of a table."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        options = vars(namespace)
        before = copy.deepcopy(options.get(self.dest, {}))
        super().__call__(parser, namespace, values, option_string)
        if not _holds(options[self.dest], before):
            options.setdefault("overridden", {})[f"{option_string} {values.partition('=')[0]}"] = self.dest


def register(commands: Any) -> None:
    summary = "Serve policies to robots over ZeroMQ, and text models over OpenAI's API, from one engine."
    parser = shared.add_command(commands, "serve", summary, run, show=lambda _: "")
    parser.register("action", None, Single)  # It becomes the action of every option that names none.
    about = "a checkpoint's folder or Hugging Face id, a name, or module:factory; repeat for more (default: reference)"
    parser.add_argument("--policy", action="append", metavar="REF", help=about)
    about = "for every policy's family; `vla inspect` lists them"
    parser.add_argument("--policy-option", dest="policy_options", action=SingleEntry, metavar="KEY=VALUE", help=about)
    about = "a folder or Hugging Face id; repeat for more; alone, no policy is served"
    parser.add_argument("--model", action="append", metavar="REF", help=about)
    parser.add_argument("--config", metavar="FILE", help="TOML; it can give each policy and model its own settings")
    shared.add_draft(parser)
    shared.add_speculation(parser)
    parser.add_argument("--bind", metavar="HOST:PORT", help="for robots (default: 127.0.0.1:5570)")
    parser.add_argument("--keys", metavar="DIR", help="the engine's folder from `vla keys`")
    for name, project, port in (("openpi", "openpi", 8000), ("groot", "Isaac-GR00T", 5555)):
        about = f"also serve {project}'s clients (default: 127.0.0.1:{port})"
        parser.add_argument(f"--{name}", nargs="?", const={}, metavar="HOST:PORT", help=about)
    parser.add_argument("--max-robots", type=int, metavar="N", help="default: as many as the measured load allows")
    parser.add_argument("--text-share", type=float, metavar="X", help="of the time, kept from robots (default: 0.1)")
    parser.add_argument("--http", metavar="HOST:PORT", help="default: 127.0.0.1:8000")
    parser.add_argument("--api-key", metavar="KEY", help="for HTTP and gateways (default: $VLA_API_KEY, or none)")
    about = "for the page and `vla fleet`, beyond loopback (default: $VLA_OPERATOR_KEY, or none)"
    parser.add_argument("--operator-key", metavar="KEY", help=about)
    shared.add_event_log(parser)
    parser.add_argument("--insecure", action="store_true", help="listen beyond loopback with no keys")
    parser.add_argument("--max-queue", type=int, metavar="N", help="unfinished choices before a 429 (default: 256)")
    parser.add_argument("--max-batch", type=int, metavar="N", help="sequences in one pass (default: 64)")
    parser.add_argument("--kv-cache-mb", type=float, metavar="MB", help="default: half the free memory")
    parser.add_argument("--disable-speculation-above", type=int, metavar="N", help="no drafts with more sequences")
    parser.add_argument("--threads", type=int, metavar="N", help="default: all cores, or with a policy one fewer")
    about = "/health is 503 while one step takes longer (default: 10, or more for a slow model)"
    parser.add_argument("--stuck-after-s", type=float, metavar="S", help=about)
    parser.add_argument("--replicas", type=int, metavar="N", help="engines on Ray, one for each GPU or node")
    shared.add_ray_address(parser)
    shared.add_model_options(parser)


def run(options: Options, stream: TextIO | None) -> None:
    from vla_runtime.server.run import serve

    def announce(ready: Result) -> None:
        if stream is None:
            print(json.dumps(ready), file=sys.__stdout__, flush=True)
        places = [f"{', '.join(ready['policies'])} at {ready['bind']}"] if ready["policies"] else []
        places += [f"{name} at {ready[name]}" for name in ("openpi", "groot") if name in ready]
        places += [f"{', '.join(ready['models'])} at {ready['http']}/v1"] if ready["models"] else []
        places += [f"the fleet's page at {ready['http']}"] if ready["policies"] and ready["http"] else []
        print(f"Ready: {'; '.join(places)}", file=sys.stderr, flush=True)

    _report_overridden(options.pop("overridden", {}), options)
    with contextlib.suppress(KeyboardInterrupt):  # the way that a server is meant to end
        serve(**options, on_ready=announce)


def _report_overridden(overridden: dict[str, str], options: Options) -> None:
    """Scripts override a default by giving its option again, so that only warns. A value may be a secret."""
    for flag, name in overridden.items():
        for kind, names in FOR_EACH.items():
            if name in names and len(set(options.get(kind, ()))) > 1:
                raise InputError(
                    f"{flag} is given with different values, and one value holds for every --{kind}. "
                    "Give each its own in a --config file."
                )
        logging.getLogger(__name__).warning("%s is given with different values, and only the last one counts.", flag)


def _holds(table: Any, part: Any) -> bool:
    if isinstance(table, dict) and isinstance(part, dict):
        return all(key in table and _holds(table[key], value) for key, value in part.items())
    return bool(table == part)
