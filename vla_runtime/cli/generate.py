"""vla generate"""

import json
import sys
from dataclasses import asdict
from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.common import extras
from vla_runtime.common.encoding import read_text
from vla_runtime.errors import InputError

MAX_FILE_BYTES = 2**20
FORMATS = ("text", "json_object", "json_schema")


def register(commands: Any) -> None:
    parser = shared.add_command(commands, "generate", "Write text with a language model.", run, show=lambda _: "")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument(
        "--model",
        metavar="REF",
        help="a folder or Hugging Face id (default: SmolLM2-360M-Instruct; with an image, SmolVLM2-256M)",
    )
    shared.add_draft(parser)
    parser.add_argument("--image", dest="images", action="append", metavar="FILE", help="may be given several times")
    shared.add_speculation(parser)
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: 0, greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="default: 0, off")
    parser.add_argument("--top-p", type=float, metavar="P", help="default: 1, off")
    parser.add_argument("--seed", type=int, metavar="S", help="default: a random one, which --json reports")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this; may be given several times")
    about = "json_object, or a JSON schema that the answer is held to: a file, or the JSON itself"
    parser.add_argument("--response-format", metavar="SCHEMA", help=about)
    parser.add_argument("--tools", metavar="TOOLS", help="OpenAI's list of functions: a file, or the JSON itself")
    parser.add_argument("--tool-choice", metavar="CHOICE", help="auto (the default), none, required, or a tool's name")
    parser.add_argument(
        "--no-parallel-tool-calls", dest="parallel_tool_calls", action="store_false", help="allow one call at most"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    shared.add_model_options(parser)


def run(options: Options, stream: TextIO | None) -> Result:
    # Mistakes that need no model are named before one is downloaded.
    if not options["prompt"].strip():
        raise InputError("The prompt is empty. Give the model something to answer.")
    extras.require("engine")
    from vla_runtime.text.pictures import Picture
    from vla_runtime.text.settings import Keywords, read_keywords

    options = options | _shape_keywords(options)
    read_keywords({name: value for name, value in options.items() if name in Keywords.__annotations__})
    pictures = [Picture.read(file) for file in options.get("images", ())]
    from vla_runtime.text.generator import TextGenerator
    from vla_runtime.text.model import DEFAULT_VISION_MODEL

    if pictures:
        options = {"model": DEFAULT_VISION_MODEL} | options | {"images": [picture.data for picture in pictures]}
    loading = {name: options.pop(name) for name in ("model", "draft", *shared.MODEL_OPTIONS) if name in options}
    generator = TextGenerator(**loading)
    if stream is None:
        return asdict(generator.generate(**options)) | {"speculation": generator.stats(), "backend": generator.backend}
    done = generator.generate(**options, on_text=lambda piece: print(piece, end="", file=stream, flush=True))
    speed = f"{done.tokens_per_second:.1f} tokens/s, {done.tokens_per_pass:.2f} per pass"
    lines = [f"{call['function']['name']}({call['function']['arguments']})" for call in done.tool_calls or ()]
    print("\n" * bool(done.text and lines) + "\n".join(lines), file=stream, flush=True)
    print(f"[{len(done.token_ids)} tokens, {speed}, finished by {done.finish_reason}]", file=sys.stderr)
    return asdict(done)


def _shape_keywords(options: Options) -> dict[str, Any]:
    """The flags' values, as OpenAI's API would be given them."""
    keywords: dict[str, Any] = {}
    if (given := options.get("response_format")) is not None:
        keywords["response_format"] = _response_format(given)
    if "tools" in options:
        keywords["tools"] = _read_json(options["tools"], "--tools")
    if (choice := options.get("tool_choice", "auto")) not in ("auto", "none", "required"):
        keywords["tool_choice"] = {"type": "function", "function": {"name": choice}}
    return keywords


def _response_format(given: str) -> Any:
    """People save a bare schema, OpenAI's `json_schema` around it, or the whole `response_format` around that."""
    value = {"type": given} if given in FORMATS else _read_json(given, "--response-format")
    keys = value if isinstance(value, dict) else {}
    if keys.get("type") in FORMATS:  # No schema has such a type.
        return value
    is_wrapped = "schema" in keys and "type" not in keys  # As a schema, it would allow any answer.
    return {"type": "json_schema", "json_schema": value if is_wrapped else {"schema": value}}


def _read_json(given: str, flag: str) -> Any:
    text = given if given.lstrip().startswith(("{", "[")) else read_text(given, MAX_FILE_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"What {flag} gives is not valid JSON: {error}.") from error
