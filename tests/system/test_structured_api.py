"""`response_format` and tools, with the official client against a real server."""

import json
from datetime import date
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from processes import serving
from pydantic import BaseModel, Field
from structured import ORDER, PICK, TOOLS, held_to, merging_tokenizer, record, save_model, tool

HELLO = [{"role": "user", "content": "héllo"}]
TOKENIZER = merging_tokenizer()


class Pick(BaseModel):
    kind: Literal["pick"]
    grams: int = Field(ge=1, le=500)


class Wait(BaseModel):
    kind: Literal["wait"]
    until: date | None


class Plan(BaseModel):
    note: str = Field(max_length=8)
    steps: list[Annotated[Pick | Wait, Field(discriminator="kind")]] = Field(min_length=1, max_length=3)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"))
    with serving("--model", folder, "--draft", folder, "--speculation", "6", "--http", "127.0.0.1:0") as process:
        client = openai.OpenAI(base_url=f"{process.ready['http']}/v1", api_key="none", max_retries=0)
        yield client, {"model": process.ready["models"][0], "messages": HELLO, "seed": 1, "max_tokens": 400}


@pytest.fixture
def chat(served):
    """Asks whole and streamed, checks that the two agree, and gives the whole answer's choices."""
    client, defaults = served

    def said(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.message.content or "", calls, choice.finish_reason

    def ask(**options):
        whole = client.chat.completions.create(**defaults | options).choices
        with client.chat.completions.stream(**defaults | options) as stream:
            streamed = stream.until_done().current_completion_snapshot.choices
        assert list(map(said, streamed)) == list(map(said, whole))
        return whole

    return ask


def favouring(text, bias=100):
    return {str(token): bias for token in TOKENIZER.convert_tokens_to_ids(list(text))}


def test_each_choice_is_valid(chat):
    choices = chat(response_format=held_to(ORDER), n=4)
    for choice in choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), ORDER)
    assert len({choice.message.content for choice in choices}) == 4


def test_any_object(chat):
    for choice in chat(response_format={"type": "json_object"}, n=3, logit_bias=favouring('"}', 6)):
        assert isinstance(json.loads(choice.message.content), dict)


def test_the_client_parses_into_a_model_and_sends_its_message_back(served):
    client, defaults = served
    message = client.chat.completions.parse(**defaults, response_format=Plan).choices[0].message
    assert isinstance(message.parsed, Plan)
    asked = {"messages": [*HELLO, message, *HELLO], "tools": [openai.pydantic_function_tool(Pick)]}
    done = client.chat.completions.parse(**defaults | asked, tool_choice="required", parallel_tool_calls=False)
    (call,) = (message := done.choices[0].message).tool_calls
    assert isinstance(call.function.parsed_arguments, Pick)
    history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    after = client.chat.completions.create(**defaults | {"messages": history, "max_tokens": 1})
    assert after.usage.prompt_tokens > len(TOKENIZER.encode(call.function.arguments + "<tool_response>done"))


def test_the_completions_route_is_held_to_a_schema_too(served):
    client, defaults = served
    body = {"model": defaults["model"], "prompt": "a", "max_tokens": 99, "response_format": held_to(PICK)}
    jsonschema.validate(json.loads(client.post("/completions", body=body, cast_to=object)["choices"][0]["text"]), PICK)


@pytest.mark.parametrize("parallel", [True, False])
def test_required_calls_are_valid(chat, parallel):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": parallel}
    choices = chat(**options, n=8, max_tokens=1000, logit_bias=favouring("_", 2))
    calls = [call for choice in choices for call in choice.message.tool_calls]
    assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", None)}
    assert (len(calls) > 8, len({call.id for call in calls})) == (parallel, len(calls))
    assert {call.function.name for call in calls} == {"pick", "pick_none"}
    for call in calls:
        jsonschema.validate(json.loads(call.function.arguments), PICK if call.function.name == "pick" else record())


def test_a_named_tool_is_called_once_and_a_cut_call_ends_with_length(chat):
    for choice in chat(tools=TOOLS, tool_choice=tool("pick"), n=3):
        assert [call.function.name for call in choice.message.tool_calls] == ["pick"]
    assert chat(tools=TOOLS, tool_choice=tool("pick"), max_tokens=30)[0].finish_reason == "length"


def test_left_to_itself_a_model_may_write_text_which_a_stop_string_ends(chat):
    options = {"tools": TOOLS, "logit_bias": favouring("<ab"), "max_tokens": 40}
    (choice,) = chat(**options)
    assert (len(choice.message.content), choice.message.tool_calls, choice.finish_reason) == (40, None, "length")
    (stopped,) = chat(**options, stop=choice.message.content[20:24])
    assert stopped.message.content == choice.message.content.partition(choice.message.content[20:24])[0]


def test_with_a_schema_and_tools_the_answer_is_one_or_the_other(chat):
    options = {"tools": TOOLS, "response_format": held_to(PICK), "parallel_tool_calls": False}
    (answer,), (call,) = (chat(**options, logit_bias=favouring("<", bias)) for bias in (-100, 100))
    jsonschema.validate(json.loads(answer.message.content), PICK)
    assert (answer.finish_reason, call.finish_reason, call.message.content) == ("stop", "tool_calls", None)


def test_tool_choice_none_is_a_plain_chat(chat):
    assert chat(tools=TOOLS, tool_choice="none", max_tokens=9) == chat(max_tokens=9)


@pytest.mark.parametrize(
    ("options", "param", "said"),
    [
        ({"response_format": held_to({"contains": {}}), "stream": True}, "response_format", "'contains'"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop", "cut the JSON"),
        ({"tools": [tool("a", record(b={"if": {}}))]}, "tools[0].function.parameters", "'if'"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": 3}, "tools", "list"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages", "tool_call_id"),
        ({"messages": [{"role": "tool", "content": "x", "tool_call_id": "a"}]}, "messages", "of no call"),
    ],
)
def test_what_cannot_be_held_to_is_a_400(chat, options, param, said):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(**options)
    assert (raised.value.param, said in raised.value.body["message"]) == (param, True)
