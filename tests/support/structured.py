"""A tiny model whose tokens span JSON's punctuation, and schemas and tools for it."""

import json

from tiny_models import byte_tokenizer, tiny
from tokenizers import trainers
from transformers import PreTrainedTokenizerFast

VOCABULARY = 352  # It is padded beyond the tokenizer's, as real models' are.
CORPUS = ['{"name": "red cube", "count": 12, "parts": [{"kind": "arm"}, {"kind": "bin"}], "done": true}\n</tool_call>']


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name} | ({"parameters": parameters} if parameters else {})}


WORD = {"type": "string", "maxLength": 12}
ORDER = record(
    name=WORD,
    count={"type": "integer", "minimum": -5, "maximum": 300},
    parts={"type": "array", "items": record(kind={"enum": ["arm", "bin", "belt"]}), "minItems": 2, "maxItems": 5},
    done={"type": "boolean"},
)
PICK = record(colour={"enum": ["red", "blué"]}, note=WORD)
TOOLS = [tool("pick", PICK), tool("pick_none")]


def merging_tokenizer():
    backend = byte_tokenizer().backend_tokenizer
    alphabet = [token for token in backend.get_vocab() if len(token) == 1]
    backend.pre_tokenizer.use_regex = False
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend = type(backend).from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))
    backend.train_from_iterator(CORPUS, trainer)
    template = byte_tokenizer().chat_template
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>", chat_template=template
    )


def save_model(folder):
    tiny(vocab_size=VOCABULARY, max_position_embeddings=2048).save_pretrained(folder)
    merging_tokenizer().save_pretrained(folder)
    return str(folder)
