"""What one request costs before it reaches the engine, and whom that holds up."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from processes import eventually
from stalls import Stall, answer, send, served_here
from tiny_models import byte_tokenizer, png, save_text_model

from vla_runtime.config import Batching
from vla_runtime.errors import PromptTooLong
from vla_runtime.server.api import jobs, schema
from vla_runtime.server.api.errors import ApiError
from vla_runtime.server.api.preparer import LONG
from vla_runtime.server.api.service import TOKENS_AT_ONCE, TextService
from vla_runtime.text.model import TextModel
from vla_runtime.text.prompts import SLICE_CHARACTERS, Prompt, Prompter, Turn
from vla_runtime.text.runner import TextRunner
from vla_runtime.text.settings import Settings

CONTEXT = 20_000
TOO_LONG = "x" * (CONTEXT + 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def server(folder):
    with served_here(model=folder, max_queue=70) as ready:
        yield ready


@pytest.fixture
def tokenising(monkeypatch):
    """Notes the first character of each prompt. One that starts with ! passes `stall`."""
    noted = SimpleNamespace(firsts=[], stall=Stall())
    raw = Prompter.raw

    def noting(self, text):
        noted.firsts.append(text[:1])
        if text[:1] == "!":
            noted.stall()
        return raw(self, text)

    monkeypatch.setattr(Prompter, "raw", noting)
    return noted


@pytest.fixture
def complete(server, folder):
    def start(prompt, **options):
        return send(server["http"], "/v1/completions", {"model": folder, "prompt": prompt, "max_tokens": 1} | options)

    return start


@pytest.mark.parametrize(
    ("prompts", "options", "param", "tokenised"),
    [
        ([TOO_LONG] * 64, {}, "prompt", 1),
        (["a", "b", *[TOO_LONG] * 62], {}, "prompt", 3),
        (["", *["a"] * 63], {}, "prompt", 1),
        ([[999], *["a"] * 63], {}, "prompt", 0),
        (["abc"] * 64, {"max_tokens": CONTEXT - 1}, "max_tokens", 1),
        (["a"] * 64, {"logit_bias": {"999": 1}}, "logit_bias", 0),
    ],
)
def test_a_request_is_refused_at_its_first_fault(complete, tokenising, prompts, options, param, tokenised):
    status, body = answer(complete(prompts, **options))
    assert (status, json.loads(body)["error"]["param"], len(tokenising.firsts)) == (400, param, tokenised)


def test_a_long_prompt_holds_up_no_short_one_and_a_full_queue_tokenises_nothing(complete, tokenising):
    with tokenising.stall.closed() as stall:
        long = complete(["!" + TOO_LONG] * 64)
        assert stall.reached.wait(60)
        assert answer(complete("a"))[0] == 200
        assert answer(complete(["b"] * 7))[0] == 429
    assert answer(long)[0] == 400
    assert tokenising.firsts == ["!", "a"]


def test_requests_with_long_prompts_take_turns(complete, tokenising, monkeypatch):
    waiting = []
    submit = ThreadPoolExecutor.submit
    with tokenising.stall.closed() as stall:
        many = complete([first * (LONG + 1) for first in "!yyyy"] + ["z" + TOO_LONG])
        assert stall.reached.wait(60)
        monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *step: waiting.append(step) or submit(*step))
        one = complete(TOO_LONG)
        eventually(lambda: waiting)
    assert (answer(one)[0], answer(many)[0]) == (400, 400)
    assert tokenising.firsts.index("x") < tokenising.firsts.index("z")


def test_a_client_that_leaves_is_prepared_for_no_further(server, complete, tokenising):
    with tokenising.stall.closed() as stall:
        leaving = complete(["!" * (LONG + 1)] * 64)
        assert stall.reached.wait(60)
        leaving.close()
        eventually(lambda: answer(complete([[1]] * 7))[0] == 200)  # Its places are free again.
    assert answer(complete(TOO_LONG))[0] == 400
    assert tokenising.firsts == ["!", "x"]


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_that_is_far_too_long_is_not_read_to_its_end(monkeypatch, chat):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["-" * 100])
    prompter = Prompter(tokenizer, None, CONTEXT)
    make = (lambda text: prompter.chat([Turn("user", [text])])) if chat else prompter.raw
    assert CONTEXT - 200 < len(make("-" * 2000 * 100 + "x" * (CONTEXT - 2100)).ids) < CONTEXT
    read = []
    encode = type(tokenizer).encode
    monkeypatch.setattr(
        type(tokenizer), "encode", lambda *given, **more: read.append(given[1]) or encode(*given, **more)
    )
    with pytest.raises(PromptTooLong):
        make("x" * 90 * CONTEXT)
    assert sum(map(len, read)) <= 2 * CONTEXT + SLICE_CHARACTERS


def test_text_that_the_template_leaves_out_does_not_count():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[-1].content }}"
    turns = [Turn("assistant", ["x" * 3 * CONTEXT]), Turn("user", ["ab"])]
    assert len(Prompter(tokenizer, None, CONTEXT).chat(turns).ids) == 2


def test_the_engine_takes_in_one_long_prompt_in_a_step(folder):
    runner = TextRunner(TextModel.load(folder), Batching())
    service = TextService(runner, "off", lambda: None)
    service.submit([runner.prepare(Prompt([1] * TOKENS_AT_ONCE), Settings()) for _ in range(3)], print)
    for taken in (1, 2, 3):
        service.exchange()
        assert len(runner.jobs) == taken


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({f"key{number}": 1 for number in range(5000)}, "key0"),
        ({"logit_bias": {f"key{number}": 1 for number in range(5000)}}, "logit_bias"),
        ({"stop": [1] * 5000}, "stop"),
    ],
)
def test_thousands_of_mistakes_are_not_each_described(options, param):
    with pytest.raises(ApiError) as raised:
        schema.parse(json.dumps({"model": "m", "prompt": "a"} | options).encode(), schema.CompletionRequest)
    assert raised.value.param.startswith(param)
    assert raised.value.__cause__ is None or raised.value.__cause__.error_count() < 20


def test_an_image_is_the_same_when_its_base64_has_lines_and_is_decoded_in_slices(monkeypatch):
    monkeypatch.setattr(jobs, "BASE64_SLICE", 8)
    url = "data:image/png;base64," + base64.encodebytes(png()).decode()
    assert jobs._file(url) == png()


def test_a_prompt_of_tokens_is_spelt_once_however_many_chunks_follow(server, folder, complete, monkeypatch):
    runner = server["services"][folder].runner
    spelt = []
    spell = runner.token_bytes
    monkeypatch.setattr(runner, "token_bytes", lambda token: spelt.append(token) or spell(token))
    options = {"stream": True, "logprobs": 0, "max_tokens": 8, "n": 2, "logit_bias": {"65": 100}}
    events = answer(complete([64] * 50, **options))[1].split("\n\n")
    assert json.loads(events[0].removeprefix("data: "))["choices"][0]["logprobs"]["text_offset"][0] == 50
    assert spelt.count(64) == 50
