"""vla serve"""

import contextlib
import json
import sys
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result


def register(commands: Any) -> None:
    summary = "Serve policies to robots over ZeroMQ, and text models over OpenAI's API, from one engine."
    parser = shared.add_command(commands, "serve", summary, run, show=lambda _: "")
    shared.add_policy(parser)
    shared.add_policy_options(parser)
    parser.add_argument("--model", metavar="REF", help="a folder or Hugging Face id; alone, no policy is served")
    parser.add_argument("--config", metavar="FILE", help="TOML; it can name several policies and models")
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
    parser.add_argument("--insecure", action="store_true", help="listen beyond loopback with no keys")
    parser.add_argument("--max-queue", type=int, metavar="N", help="unfinished choices before a 429 (default: 256)")
    parser.add_argument("--max-batch", type=int, metavar="N", help="sequences in one pass (default: 64)")
    parser.add_argument("--kv-cache-mb", type=float, metavar="MB", help="default: half the free memory")
    parser.add_argument("--disable-speculation-above", type=int, metavar="N", help="no drafts with more sequences")
    parser.add_argument("--threads", type=int, metavar="N", help="default: all cores, or with a policy one fewer")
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
        print(f"Ready: {'; '.join(places)}", file=sys.stderr, flush=True)

    with contextlib.suppress(KeyboardInterrupt):  # the way that a server is meant to end
        serve(**options, on_ready=announce)
