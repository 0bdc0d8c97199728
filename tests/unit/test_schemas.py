"""Whatever a schema's grammar lets through is valid, and a schema that cannot be held to is refused by its keyword."""

import json
import random
from datetime import date
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator, FormatChecker
from structured import ORDER, PICK, TOOLS, VOCABULARY, WORD, held_to, merging_tokenizer, record, tool
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vla_runtime.speculation.sequence import DeadEnd, Sequence
from vla_runtime.text.detokenizer import Detokenizer
from vla_runtime.text.job import TextJob
from vla_runtime.text.prompts import Prompt, Prompter, Turn
from vla_runtime.text.structured.calls import Call, CallReader, joined
from vla_runtime.text.structured.compiler import Compiler
from vla_runtime.text.structured.shape import ShapeError, read_shape

TOKENIZER = merging_tokenizer()
END = TOKENIZER.eos_token_id
COMPILER = Compiler(TOKENIZER, {END}, VOCABULARY)
CLOSERS = {END, *TOKENIZER.convert_tokens_to_ids(list('"]},'))}
TAGGED = {name: record(kind={"const": name}, size=WORD) for name in ("arm", "bin")}


def compiled(schema):
    return COMPILER.compile(read_shape(held_to(schema)))


def walk(grammar, seed, end=END):
    """A random answer's tokens. It closes what is open often enough to end."""
    rng, output = random.Random(seed), []
    while allowed := grammar(output):
        closers = [token for token in sorted(CLOSERS) if token in allowed]
        if (token := rng.choice(closers if closers and rng.random() < 0.4 else list(allowed))) == end:
            break
        output.append(token)
    assert not isinstance(allowed, DeadEnd), allowed.reason
    return output


def accepts(schema, text):
    matcher = compiled(schema).start.deep_copy()
    return matcher.consume_tokens(TOKENIZER.encode(text)) and matcher.is_accepting()


@pytest.mark.parametrize(
    "schema",
    [
        ORDER,
        True,
        {"type": ["number", "null"], "exclusiveMinimum": -0.5, "maximum": 2, "multipleOf": 0.25},
        {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1, "deprecated": True},
        {"enum": ["a <end> b", "<pad>", 'é\n"', 1.5, None, {"a": [1]}]},
        record(**{name: {"type": "string", "format": name} for name in ("date", "ipv4", "ipv6", "uuid", "email")}),
        {"type": "string", "pattern": r"^\W\D\S\s[^\w\d][\w-]{2}$"},
        {"type": "array", "prefixItems": [WORD, {"const": 1}], "items": False, "uniqueItems": False},
        {"type": "object", "patternProperties": {"^x": WORD}, "additionalProperties": False, "minProperties": 1},
        record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in TAGGED], "$defs": TAGGED | {"unused": {"not": {}}}},
        {"$ref": "#/parts/a~1b%20c", "parts": {"a/b c": record(contains=WORD, format=WORD)}},
        {"const": "long " * 500},
    ],
    ids=lambda schema: json.dumps(schema)[:50],
)
def test_every_answer_that_the_grammar_allows_is_valid(schema):
    validator, start = Draft202012Validator(schema, format_checker=FormatChecker()), compiled(schema)
    for seed in range(1 if "long" in str(schema) else 12):
        validator.validate(json.loads(TOKENIZER.decode(walk(start.grammar(), seed), skip_special_tokens=True)))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number", "exclusiveMaximum": 1}, "0.9", "0." + "9" * 20),
        ({"exclusiveMinimum": -2.5}, "-2.49", "-2.4" + "9" * 20),
        ({"type": "number", "minimum": -0.25, "exclusiveMaximum": 0}, "-0.001", "-0"),
        ({"format": "date-time"}, '"2024-02-29T23:59:59.5+01:00"', '"2024-02-29T23:59:60Z"'),
        ({"pattern": r"^\W$"}, '"-"', '"é"'),
        ({"pattern": r"^\S$"}, '"é"', '"\\u001D"'),
        ({"pattern": r"^\\d[^\d]$"}, '"\\\\dé"', '"\\\\d٣"'),
    ],
)
def test_what_a_reader_in_python_would_refuse_is_not_written(schema, good, bad):
    assert (accepts(schema, good), accepts(schema, bad)) == (True, False)


def test_the_dates_are_those_of_the_calendar():
    for year in (0, 4, 1900, 2000, 2023, 2024):
        for month, day in ((2, 28), (2, 29), (2, 30), (4, 30), (4, 31), (12, 31), (13, 1), (1, 0)):
            try:
                exists = bool(date(year, month, day))
            except ValueError:
                exists = False
            assert accepts({"format": "date"}, f'"{year:04}-{month:02}-{day:02}"') == exists


CHAIN = {"$ref": "#/0"} | {str(n): {"$ref": f"#/{n + 1}"} for n in range(99)} | {"99": {}}


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        (record(a={"type": "array", "uniqueItems": True}), "'uniqueItems' at '#/properties/a'"),
        ({"$ref": "#/hidden", "hidden": {"not": {}}}, "'not' at '#/hidden'"),
        ({"x-guidance": {"lenient": True}}, "'x-guidance'"),
        ({"$ref": "other.json#/a"}, "'$ref' at '#' must point into this schema"),
        ({"$ref": "#/$defs/absent"}, "'$ref'"),
        ({"$schema": "urn:mine"}, "'$schema'"),
        ({"items": {"$id": "inner", "$ref": "#/a"}, "a": {}}, "'$id'"),
        (record(again={"$ref": "#"}), "'$ref' at '#' makes the schema require itself"),
        ({"format": "colour"}, "'format'"),
        (record(a=WORD, b={"type": "string", "pattern": "(?=x)"}), "'pattern' at '#/properties/b'"),
        (record(a={"oneOf": [{"type": "integer"}, {"minimum": 2}]}), "'oneOf' at '#/properties/a'"),
        ({"oneOf": [{"$ref": "#/a"}, {"$ref": "#/a"}], "a": TAGGED["arm"]}, "'oneOf'"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "'minimum'"),
        ({"multipleOf": 0.1}, "'multipleOf'"),
        ({"const": [2**53 + 1]}, "'const'"),
        ({"minProperties": 2}, "'minProperties'"),
        ({"type": "strin"}, "'type'"),
        ({"required": "a"}, "'required'"),
        ({"maxLength": "5"}, "'maxLength'"),
        ({"items": 3}, "'items'"),
        ({"properties": {"a\nb": {}}}, "'properties'"),
        ({"properties": dict.fromkeys(map(str, range(257)), True)}, "256 at most"),
        (False, "no answer"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
        ({"description": "x" * 2**17}, "131072 characters"),
        (reduce(lambda inner, _: {"items": inner}, range(64), {}), "nested 64 deep"),
        (CHAIN, "more than 64 schemas"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_held_to_is_refused_by_name(schema, said):
    with pytest.raises(ShapeError) as raised:
        compiled(schema)
    assert (said in str(raised.value), raised.value.param) == (True, "response_format"), raised.value


KEYWORDS = ["$ref", "allOf", "oneOf", "enum", "format", "items", "minimum", "properties", "required", "type"]


def nested(inner):
    return st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3)


@given(st.recursive(st.sampled_from([None, True, 0, 2, -1.5, "", "#", "object", "array"]), nested))
def test_a_malformed_schema_is_compiled_or_refused_and_never_raises_otherwise(value):
    for keyword in KEYWORDS:
        try:
            assert compiled({"type": "object", keyword: value}).first
        except ShapeError as error:
            assert "keyword" in str(error)


def test_the_callers_schema_is_left_as_it_was():
    schema = record(day={"format": "date"}, share={"exclusiveMaximum": 1})
    before = json.dumps(schema)
    compiled(schema)
    assert json.dumps(schema) == before


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_order_of_the_questions_changes_no_mask(choice):
    start = COMPILER.compile(read_shape(tools=TOOLS, tool_choice=choice))
    call = Call('{"colour": "red", "note": "a <b> c"}', name="pick").as_text()
    outputs = [TOKENIZER.encode("Hi <tool " * (choice == "auto") + f"{call}\n{call}"), walk(start.grammar(), 0)]
    prefixes = [output[:length] for output in outputs for length in range(len(output) + 1)]
    random.Random(0).shuffle(prefixes)
    grammar = start.grammar()
    for prefix in prefixes * 2:
        assert list(grammar(prefix)) == list(start.grammar()(prefix))
    assert END in grammar(outputs[0])


def test_a_draft_that_breaks_the_matcher_does_not_harm_the_output():
    grammar = compiled(ORDER).grammar()
    output = walk(compiled(ORDER).grammar(), 0)
    assert isinstance(grammar([*output[:3], TOKENIZER.pad_token_id]), DeadEnd)
    assert output[5] in grammar(output[:5])


def test_a_tokenizer_that_puts_a_space_first_spells_fixed_text_rightly():
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", '"', "ab", '▁"']
    merges = [("a", "b"), ("▁", '"')]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    start = Compiler(tokenizer, {0}, len(pieces)).compile(read_shape(held_to({"const": ["ab", "é"]})))
    output = walk(start.grammar(), 0, end=0)
    assert (tokenizer.decode(output), pieces.index("ab") in output) == ('["ab", "é"]', True)


def test_a_model_with_no_end_token_is_refused():
    with pytest.raises(ShapeError, match="no end token"):
        Compiler(TOKENIZER, (), VOCABULARY).compile(read_shape({"type": "json_object"}))


@pytest.mark.parametrize(
    ("options", "param", "said"),
    [
        ({"response_format": "json"}, "response_format", "json_object"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "schema is missing"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format", "'schema' is not"),
        ({"tools": [tool("a")] * 2}, "tools[1]", "named a too"),
        ({"tools": [tool('a"')]}, "tools[0]", "letters"),
        ({"tools": [{"type": "custom"}]}, "tools[0]", "'function'"),
        ({"tools": [tool(f"t{n}") for n in range(129)]}, "tools", "128"),
        ({"tools": [tool("a", WORD)]}, "tools[0].function.parameters", "'object'"),
        ({"tools": [tool("a", PICK), tool("b", record(c={"pattern": "("}))]}, "tools[1].function.parameters", "'patt"),
        ({"tools": TOOLS, "tool_choice": tool("place")}, "tool_choice", "no tool named 'place'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "'required'"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
    ],
)
def test_a_bad_option_is_named(options, param, said):
    with pytest.raises(ShapeError) as raised:
        COMPILER.compile(read_shape(**options))
    assert (raised.value.param, said in str(raised.value)) == (param, True), raised.value


@given(st.sampled_from(["", "a <tool_ <", "x\n"]), st.integers(0, 2), st.integers(1, 30))
def test_calls_are_read_alike_however_the_text_is_cut(text, count, size):
    arguments = json.dumps({"a": {"b": '}\n</tool_call><tool_call>", "arguments": '}})
    answer = text + "\n".join([Call(arguments, name="pick").as_text()] * count)
    reader, read, pieces = CallReader(after_text=True), "", []
    for start in range(0, len(answer), size):
        read += reader.add(answer[start : start + size])
        pieces += reader.take()
    assert read + reader.add("", final=True) == text
    assert [(call.index, call.name, call.arguments) for call in joined(pieces)] == [
        (index, "pick", arguments) for index in range(count)
    ]


@pytest.mark.parametrize("at_once", [1, 99])
@pytest.mark.parametrize(
    ("stop", "text", "calls", "reason"),
    [("red", "On it.", 1, "tool_calls"), (".x", "On it.", 1, "tool_calls"), ("it", "On ", 0, "stop")],
)
def test_a_stop_string_ends_text_and_never_cuts_a_call(at_once, stop, text, calls, reason):
    arguments = '{"colour": "red", "note": ""}'
    tokens = [*TOKENIZER.encode("On it." + Call(arguments, name="pick").as_text()), END]
    sequence, deltas = Sequence(prompt=[1], max_tokens=99, stop_tokens={END}), []
    job = TextJob(Prompt([1]), sequence, (stop,), Detokenizer(TOKENIZER, [1]), CallReader(after_text=True))
    while job.finish_reason is None:
        for token in tokens[len(sequence.output) :][:at_once]:
            sequence.commit(token)
        deltas += filter(None, [job.collect()])
    assert ("".join(delta.text for delta in deltas), job.finish_reason) == (text, reason)
    assert [call.arguments for call in joined(piece for delta in deltas for piece in delta.calls)] == [
        arguments
    ] * calls


@pytest.mark.parametrize(("refuses", "start"), [("none", "<system>You have"), ("system", "<user>You have")])
def test_tools_are_described_whether_or_not_the_template_has_a_system_role(refuses, start):
    tokenizer = merging_tokenizer()
    guard = f"{{% if messages[0].role == '{refuses}' %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
    tokenizer.chat_template = guard + tokenizer.chat_template
    tools = read_shape(tools=[tool("pick", record(note={"description": "<end>"}))]).tools
    ids = Prompter(tokenizer, None, 2048).chat([Turn("user", ["Go"])], tools).ids
    text = tokenizer.decode(ids)
    assert (text.startswith(start), text.endswith("Go<assistant>"), '"<end>"' in text, END in ids) == (
        True,
        True,
        True,
        False,
    )


def test_json_that_spells_a_call_is_no_call():
    reader = CallReader(after_text=False)
    assert ("".join(map(reader.add, '["<tool_call>"]')), reader.take()) == ('["<tool_call>"]', [])
