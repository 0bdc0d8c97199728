"""vla generate"""

import sys
from dataclasses import asdict
from typing import Any, TextIO

from vla_runtime import extras
from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.decode.depth import resolve_depth
from vla_runtime.errors import InputError


def register(commands: Any) -> None:
    parser = shared.add_command(commands, "generate", "Write text with a language model.", run, show=lambda _: "")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--model", metavar="REF", help="a folder or Hugging Face id (default: SmolLM2-360M-Instruct)")
    parser.add_argument("--draft", metavar="REF", help="a small model with the same tokenizer (default: lookup)")
    shared.add_speculation(parser)
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: 0, greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="default: 0, off")
    parser.add_argument("--top-p", type=float, metavar="P", help="default: 1, off")
    parser.add_argument("--seed", type=int, metavar="S", help="default: a random one, which --json reports")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    shared.add_model_options(parser)


def run(options: Options, stream: TextIO | None) -> Result:
    # Mistakes that need no model are named before one is downloaded.
    if not options["prompt"].strip():
        raise InputError("The prompt is empty. Give the model something to answer.")
    if options.get("max_tokens", 1) < 1:
        raise InputError(f"max-tokens must be at least 1, not {options['max_tokens']}.")
    resolve_depth(options.get("speculation", "auto"), auto=0)
    extras.require("engine")
    from vla_runtime.decode.sampling import Sampling

    Sampling(**{name: options[name] for name in ("temperature", "top_k", "top_p", "seed") if name in options})
    from vla_runtime.text.generator import TextGenerator

    loading = {name: options.pop(name) for name in ("model", "draft", "device", "dtype", "portable") if name in options}
    generator = TextGenerator(**loading)
    if stream is None:
        return asdict(generator.generate(**options))
    done = generator.generate(**options, on_text=lambda piece: print(piece, end="", file=stream, flush=True))
    speed = f"{done.tokens_per_second:.1f} tokens/s, {done.tokens_per_pass:.2f} per pass"
    print(file=stream, flush=True)
    print(f"[{len(done.token_ids)} tokens, {speed}, finished by {done.finish_reason}]", file=sys.stderr)
    return asdict(done)
