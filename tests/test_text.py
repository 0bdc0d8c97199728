import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny_models import byte_tokenizer, greedy, save_text_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from vla_runtime import DecodeError, TextGenerator
from vla_runtime.text.checkpoint import Checkpoint
from vla_runtime.text.detokenizer import Detokenizer

TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("raw", "text"), [(True, "héllo"), (False, "<user>héllo<assistant>")])
def test_text_equals_transformers_and_streams_whole(folder, raw, text):
    expected = greedy(AutoModelForCausalLM.from_pretrained(folder), TOKENIZER.encode(text), 30, eos_token_id=256)
    pieces = []
    done = TextGenerator(folder, draft=folder).generate("héllo", max_tokens=30, raw=raw, on_text=pieces.append)
    assert done.token_ids == expected
    assert done.text == "".join(pieces) == TOKENIZER.decode(expected, skip_special_tokens=True)
    assert len(pieces) > 1
    assert done.tokens_per_pass > 1


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd<")), st.integers(1, 5))
def test_a_split_character_is_held_back(text, stride):
    ids, detokenizer = TOKENIZER.encode(text), Detokenizer(TOKENIZER, TOKENIZER.encode("日本"))
    pieces = [detokenizer.advance(ids[:stop], final=stop >= len(ids)) for stop in range(0, len(ids) + stride, stride)]
    assert "".join(pieces) == text


def test_the_reported_seed_repeats_a_sample(folder):
    generator = TextGenerator(folder)
    first = generator.generate("a", temperature=2.0, max_tokens=20)
    again = generator.generate("a", temperature=2.0, max_tokens=20, seed=first.seed, speculation="off")
    assert again.token_ids == first.token_ids


@pytest.mark.parametrize(
    ("prompt", "message"), [(" \n", "empty"), ("a" * 200, "context holds 96"), ("\udcff", "UTF-8")]
)
def test_a_bad_prompt_is_named(folder, prompt, message):
    with pytest.raises(DecodeError, match=message):
        TextGenerator(folder).generate(prompt)


def test_a_drafter_with_another_tokenizer_is_refused(folder, tmp_path):
    with pytest.raises(DecodeError, match="another tokenizer"):
        TextGenerator(folder, draft=save_text_model(tmp_path, reverse=True))


def drop_a_tensor(path):
    save_file({name: t for name, t in load_file(path).items() if name != "model.norm.weight"}, path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", lambda path: path.unlink(), "no config.json"),
        ("config.json", lambda path: path.write_text("{"), "Cannot read the configuration"),
        ("config.json", lambda path: path.write_text('{"model_type": "t5"}'), "encoder-decoder"),
        ("tokenizer.json", lambda path: path.unlink(), "Cannot read the tokenizer"),
        ("model.safetensors", lambda path: path.rename(path.with_name("pytorch_model.bin")), "no model.safetensors"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:5000]), "Cannot read the weights"),
        ("model.safetensors", drop_a_tensor, "model.norm.weight"),
    ],
)
def test_a_damaged_checkpoint_is_refused(folder, tmp_path, file, damage, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    damage(copy / file)
    with pytest.raises(DecodeError, match=message):
        TextGenerator(str(copy))


def test_a_sharded_checkpoint_reads_the_same(folder, tmp_path):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path, max_shard_size="40KB")
    TOKENIZER.save_pretrained(tmp_path)
    whole, sharded = (TextGenerator(str(path)).generate("a", max_tokens=9).token_ids for path in (folder, tmp_path))
    assert sharded == whole


def test_real_weights_give_the_tokens_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        Checkpoint(name)
    except DecodeError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded here")
    prompt = "Repeat this twice: the quick brown fox jumps over the lazy dog."
    chat = AutoTokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True
    )
    expected = greedy(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), chat["input_ids"], 32)
    for draft, floor in (("lookup", 1.2), (name, 3)):
        done = TextGenerator(name, draft=draft, device="cpu").generate(prompt, max_tokens=32)
        assert done.token_ids == expected
        assert done.tokens_per_pass > floor
