"""vla serve"""

import contextlib
import json
import sys
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result


def register(commands: Any) -> None:
    parser = shared.add_command(commands, "serve", "Serve a text model over OpenAI's API.", run, show=lambda _: "")
    parser.add_argument("--model", metavar="REF", required=True, help="a folder or Hugging Face id")
    shared.add_draft(parser)
    shared.add_speculation(parser)
    parser.add_argument("--http", metavar="HOST:PORT", help="default: 127.0.0.1:8000")
    parser.add_argument("--api-key", metavar="KEY", help="clients must send it (default: $VLA_API_KEY, or none)")
    parser.add_argument("--insecure", action="store_true", help="listen beyond loopback with no key")
    parser.add_argument("--max-queue", type=int, metavar="N", help="unfinished choices before a 429 (default: 256)")
    parser.add_argument("--max-batch", type=int, metavar="N", help="sequences in one pass (default: 64)")
    parser.add_argument("--kv-cache-mb", type=float, metavar="MB", help="default: half the free memory")
    parser.add_argument("--disable-speculation-above", type=int, metavar="N", help="no drafts with more sequences")
    shared.add_model_options(parser)


def run(options: Options, stream: TextIO | None) -> None:
    from vla_runtime.serving.run import serve

    def announce(ready: Result) -> None:
        if stream is None:
            print(json.dumps(ready), file=sys.__stdout__, flush=True)
        print(f"Ready: {ready['http']}/v1", file=sys.stderr, flush=True)

    with contextlib.suppress(KeyboardInterrupt):  # the way that a server is meant to end
        serve(**options, on_ready=announce)
