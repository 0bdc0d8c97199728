"""The official client against a real server."""

import base64
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest
import torch
from processes import eventually, metric, serving
from tiny_models import byte_tokenizer, greedy, png, save_text_model
from transformers import AutoModelForCausalLM

TOKENIZER = byte_tokenizer()
HELLO = [{"role": "user", "content": "héllo"}]
PROMPT = TOKENIZER.encode("<user>héllo<assistant>")
CONTEXT = 30_000
ENDLESS = {"messages": HELLO, "logit_bias": {"256": -100}, "max_tokens": CONTEXT - 100}


class Server:
    def __init__(self, process):
        self.process, self.url, (self.model,) = process, process.ready["http"], process.ready["models"]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="sesame", max_retries=0)

    def chat(self, **options):
        defaults = {"model": self.model, "messages": HELLO, "max_tokens": 30, "temperature": 0}
        return self.client.chat.completions.create(**defaults | options)

    def complete(self, **options):
        return self.client.completions.create(**{"model": self.model, "prompt": "héllo", "temperature": 0} | options)

    def send(self, path, body=None, **headers):
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        connection.request("GET" if body is None else "POST", path, body, {"Authorization": "Bearer sesame"} | headers)
        return connection

    def fetch(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection, connection.getresponse() as response:
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        return metric(self.process, name, **labels)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def server(folder):
    """Its drafter is the model itself, so ends fall inside accepted blocks."""
    options = ["--speculation", "6", "--http", "127.0.0.1:0", "--api-key", "sesame", "--max-queue", "12"]
    with serving("--model", folder, "--draft", folder, *options) as process:
        yield Server(process)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_a_chat_is_that_of_transformers(server, stock, limit):
    done = server.chat(**{"max_tokens": openai.omit, limit: 17})
    (choice,) = done.choices
    assert (choice.message.content, choice.finish_reason) == (TOKENIZER.decode(greedy(stock, PROMPT, 17)), "length")
    assert (done.object, done.model, choice.message.role) == ("chat.completion", server.model, "assistant")
    assert (done.usage.prompt_tokens, done.usage.completion_tokens, done.usage.total_tokens) == (23, 17, 40)


def test_a_stream_adds_up_to_the_whole_and_ends_with_its_usage(server):
    options = {"n": 2, "temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 2}
    whole = server.chat(**options)
    *chunks, last = server.chat(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        streamed = [token.bytes for piece in own for token in piece.logprobs.content]
        assert streamed == [token.bytes for token in choice.logprobs.content]


def test_the_clients_own_stream_helper_accepts_our_chunks(server):
    with server.client.chat.completions.stream(model=server.model, messages=HELLO, stop="e", seed=1) as stream:
        text = stream.get_final_completion().choices[0].message.content
    assert text == server.chat(stop="e", seed=1, temperature=1, max_tokens=2000).choices[0].message.content


def test_a_seed_gives_the_same_choices_alone_and_among_others(server):
    def texts(seed):
        return [choice.message.content for choice in server.chat(n=2, temperature=1, seed=seed).choices]

    alone = [texts(seed) for seed in range(5)]
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(texts, range(5))) == alone
    assert len({text for pair in alone for text in pair}) == 10
    assert texts(None) != texts(None)


def test_a_stop_string_ends_the_text_and_the_usage(server):
    letters = {"logit_bias": {str(token): 50 for token in TOKENIZER.encode("abcdefgh")}}
    text = server.chat(**letters).choices[0].message.content
    at = text.index(stop := text[9:12])
    for max_tokens in (30, at + 3):  # the second: both ends at once
        done = server.chat(**letters, stop=["never", stop], max_tokens=max_tokens)
        assert (done.choices[0].message.content, done.choices[0].finish_reason) == (text[:at], "stop")
        assert done.usage.completion_tokens == at + 3
    assert (
        "".join(c.choices[0].delta.content or "" for c in server.chat(**letters, stop=stop, stream=True)) == text[:at]
    )


def test_the_end_token_stops_a_choice(server):
    (choice,) = server.chat(logit_bias={"256": 100}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_penalties_and_logprobs_follow_their_definitions(server, stock):
    output, logprobs = [], []
    for _ in range(30):
        logits = stock(torch.tensor([PROMPT + output])).logits[0, -1].detach()
        counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=257)
        output.append(int((logits + 0.7 * counts + 0.5 * (counts > 0)).argmax()))
        logprobs.append(logits.log_softmax(0))
    assert output != greedy(stock, PROMPT, 30)
    (choice,) = server.chat(frequency_penalty=-0.7, presence_penalty=-0.5, logprobs=True, top_logprobs=3).choices
    assert choice.message.content == TOKENIZER.decode(output)
    assert bytes(byte for token in choice.logprobs.content for byte in token.bytes).decode(errors="replace") == (
        choice.message.content
    )
    for ours, token, theirs in zip(choice.logprobs.content, output, logprobs, strict=True):
        assert ours.logprob == pytest.approx(float(theirs[token]), abs=1e-3)
        assert [top.logprob for top in ours.top_logprobs] == pytest.approx(theirs.topk(3).values.tolist(), abs=1e-3)


def test_completions(server, stock):
    ids = TOKENIZER.encode("héllo")
    text = TOKENIZER.decode(greedy(stock, ids, 16))
    done = server.complete(prompt=["héllo", "x"], n=2, logprobs=1)
    assert [choice.text == text for choice in done.choices] == [True, True, False, False]
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (7, 64)
    assert (done.choices[0].logprobs.text_offset[0], done.choices[2].logprobs.text_offset[0]) == (5, 1)
    assert len(done.choices[0].logprobs.tokens) == len(done.choices[0].logprobs.text_offset) == 16
    assert server.complete(prompt=ids).choices[0].text == text
    assert "".join(chunk.choices[0].text for chunk in server.complete(stream=True, echo=True)) == "héllo" + text


def test_options_that_clients_send_unasked_change_nothing(server):
    idle = {"top_k": -1, "repetition_penalty": 1.0, "prompt_cache_key": "k", "safety_identifier": "s"}
    named = [HELLO[0] | {"name": "operator"}]
    assert server.chat(messages=named, extra_body=idle).choices == server.chat().choices
    with pytest.raises(openai.BadRequestError, match="repetition_penalty"):
        server.chat(extra_body={"repetition_penalty": 1.1})


def test_an_earlier_turn_is_reused(server):
    messages = [{"role": "developer", "content": "s" * 100}, *HELLO]
    assert server.chat(messages=messages).usage.prompt_tokens_details.cached_tokens == 0
    assert server.chat(messages=messages * 2).usage.prompt_tokens_details.cached_tokens == 112


def test_models_health_and_metrics(server):
    server.chat()
    assert [model.id for model in server.client.models.list()] == [server.model]
    assert server.client.models.retrieve(server.model).id == server.model
    assert server.fetch("/health", Authorization="")[0] == 200
    accepted, drafted = (server.metric(f"{kind}_tokens_total", drafter="model") for kind in ("accepted", "drafted"))
    assert 0 < server.metric("accepted_tokens_total", position="6") < accepted
    assert drafted - accepted == server.metric("wasted_tokens_total", drafter="model")
    assert server.metric("steps_total") > 0 < server.metric("depth_chosen_total", depth="6")


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/v1/completions"])
@pytest.mark.parametrize("key", ["", "Bearer wrong", "Bearer sésame", "Basic sesame"])
def test_a_wrong_key_is_refused(server, path, key):
    status, body = server.fetch(path, "{}" if "completions" in path else None, Authorization=key)
    assert (status, json.loads(body)["error"]["code"]) == (401, "invalid_api_key")


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("options", "status", "param", "message"),
    [
        ({"model": "gpt"}, 404, "model", "'gpt' is not served"),
        ({"messages": []}, 400, "messages", "at least 1"),
        ({"messages": [{"role": "robot", "content": "x"}]}, 400, "messages[0].role", "user"),
        ({"messages": [{"role": "user"}]}, 400, "messages[0].content", "required"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, 400, "messages[0].content[0].text", "requ"),
        ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, 400, "messages", "holds 30000"),
        ({"max_tokens": CONTEXT}, 400, "max_tokens", "holds 30000"),
        ({"max_tokens": "5"}, 400, "max_tokens", "integer"),
        ({"max_tokens": 0}, 400, "max_tokens", "greater"),
        ({"max_completion_tokens": 4}, 400, "max_tokens", "differ"),
        ({"temperature": 3}, 400, "temperature", "2"),
        ({"stream": "yes"}, 400, "stream", "boolean"),
        ({"stop": ["a", 3]}, 400, "stop[1]", "string"),
        ({"n": 13}, 400, "n", "12 choices"),
        ({"top_logprobs": 2}, 400, "top_logprobs", "logprobs set"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias", "vocabulary"),
        ({"functions": [{"name": "f"}]}, 400, "functions", "not supported"),
        ({"extra_body": {"temprature": 1}}, 400, "temprature", "not supported"),
        (image("picture.png"), 400, "messages", "No URL or path is fetched"),
        (image("data:image/png;base64,!"), 400, "messages", "base64"),
        ({"messages": [{"role": "user", "content": "," * 300_000}]}, 413, None, "commas and brackets"),
        (image(f"data:image/png;base64,{base64.b64encode(png()).decode()}"), 400, "messages", "reads no images"),
    ],
)
def test_a_bad_request_is_named(server, options, status, param, message):
    with pytest.raises(openai.APIStatusError) as raised:
        server.chat(**options)
    assert (raised.value.status_code, raised.value.param, raised.value.type) == (status, param, "invalid_request_error")
    assert message in raised.value.body["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xff", b"[" * 100_000, b'{"model": NaN}', b"9" * 5000])
def test_a_body_that_is_no_request_is_refused(server, body):
    status, text = server.fetch("/v1/chat/completions", body)
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")


def test_an_oversized_body_is_refused_before_it_is_sent_and_other_routes_in_the_same_shape(server):
    answers = server.fetch("/v1/completions", b"", **{"Content-Length": "99999999"}), server.fetch("/v1/embeddings")
    assert [(status, list(json.loads(text))) for status, text in answers] == [(413, ["error"]), (404, ["error"])]


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_a_disconnect_cancels(server, stream):
    cancelled = server.metric("requests_finished_total", reason="cancelled")
    body = json.dumps({"model": server.model, "n": 12, "stream": stream} | ENDLESS)
    with closing(server.send("/v1/chat/completions", body)):
        eventually(lambda: server.metric("requests_running") == 12)
        with pytest.raises(openai.RateLimitError, match="queue of 12"):
            server.chat()
    eventually(lambda: server.metric("requests_finished_total", reason="cancelled") == cancelled + 12)
    assert server.metric("kv_cache_used_tokens") == server.metric("requests_running") == 0
    assert server.chat().choices


def test_a_request_with_a_whole_batch_of_choices_lets_a_later_one_in(folder):
    with serving("--model", folder, "--max-batch", "4", "--http", "127.0.0.1:0") as process:
        server = Server(process)
        with server.chat(**ENDLESS, n=4, stream=True):
            eventually(lambda: server.metric("requests_running") == 4)
            assert server.chat().choices
            assert server.metric("requests_finished_total") == 1


def test_one_failing_request_fails_alone_and_a_signal_ends_the_rest_with_an_error(stock, tmp_path):
    broken = AutoModelForCausalLM.from_pretrained(stock.name_or_path)
    broken.model.embed_tokens.weight.data[TOKENIZER.encode("~")[0]] = torch.nan
    broken.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    with serving("--model", str(tmp_path), "--http", "127.0.0.1:0", forked=False) as process:
        server = Server(process)
        healthy = server.chat(**ENDLESS | {"logit_bias": {"256": -100, TOKENIZER.encode("~")[0]: -100}}, stream=True)
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.complete(prompt="~")
        assert server.metric("requests_running") == 1
        process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="stopping"):
            list(healthy)
        assert process.wait(60) == 0
