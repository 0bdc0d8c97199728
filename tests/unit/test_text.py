import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny_models import byte_tokenizer, greedy, reachable, save_text_model
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from vla_runtime import DecodeError, TextGenerator
from vla_runtime.speculation.sequence import Sequence
from vla_runtime.text.detokenizer import Detokenizer
from vla_runtime.text.job import TextJob
from vla_runtime.text.prompts import Prompt

TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("raw", "text"), [(True, "héllo"), (False, "<user>héllo<assistant>")])
def test_text_equals_transformers_and_streams_whole(folder, raw, text):
    expected = greedy(AutoModelForCausalLM.from_pretrained(folder), TOKENIZER.encode(text), 30, eos_token_id=256)
    pieces = []
    done = TextGenerator(folder, draft=folder).generate(
        "héllo", max_tokens=30, raw=raw, speculation=3, on_text=pieces.append
    )
    assert done.token_ids == expected
    assert done.text == "".join(pieces) == TOKENIZER.decode(expected, skip_special_tokens=True)
    assert len(pieces) > 1
    assert done.tokens_per_pass > 1


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd<")))
def test_a_split_character_is_held_back(text):
    detokenizer = Detokenizer(TOKENIZER, TOKENIZER.encode("日本"))
    assert "".join(map(detokenizer.add, TOKENIZER.encode(text))) == text
    assert detokenizer.flush() == ""


def test_a_prompt_that_ends_in_spelt_bytes_spoils_no_character():
    bytes_only = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = Tokenizer(models.BPE(bytes_only, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    detokenizer = Detokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), list("日本".encode()))
    assert "".join(map(detokenizer.add, "語です".encode())) + detokenizer.flush() == "語です"


@given(st.text("abé", max_size=20), st.lists(st.text("abé", min_size=1, max_size=3), max_size=3), st.integers(1, 9))
def test_a_stop_string_cuts_the_same_however_many_tokens_a_pass_accepts(text, stops, stride):
    ids, sequence = TOKENIZER.encode(text), Sequence(prompt=[0], max_tokens=99)
    job, sent = TextJob(Prompt([0]), sequence, tuple(stops), Detokenizer(TOKENIZER, [])), ""
    while job.finish_reason is None:
        sequence.output = ids[: len(sequence.output) + stride]
        sequence.finish_reason = "length" if sequence.output == ids else None
        sent += getattr(job.collect(), "text", "")
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    cut = None if end is None else end - max(len(stop) for stop in stops if text[:end].endswith(stop))
    assert (sent, job.finish_reason) == (text[:cut], "length" if end is None else "stop")
    assert job.token_ids == TOKENIZER.encode(text[:end])


def test_a_batch_and_interleaved_streams_give_what_each_prompt_gets_alone(folder):
    generator, prompts = TextGenerator(folder), ["a", "bb", [{"role": "user", "content": "c"}]]
    options = {"temperature": 1.0, "seed": 4, "max_tokens": 30}
    alone = [generator.generate(prompt, **options).text for prompt in prompts]
    assert [done.text for done in generator.generate_batch(prompts, **options)] == alone
    streams = [generator.stream(prompt, **options) for prompt in prompts]
    firsts = [next(stream) for stream in streams]
    streams[2].close()
    assert [first + "".join(stream) for first, stream in zip(firsts, streams, strict=True)] == [*alone[:2], firsts[2]]
    assert generator._runner.tokens.model.pool.used_blocks == 0


def test_a_special_token_spelt_in_a_message_stays_text(folder):
    generator = TextGenerator(folder)
    assert generator.generate("<end>", max_tokens=1).prompt_tokens == len("<user><end><assistant>")
    assert generator.generate("<end>", max_tokens=1, raw=True).prompt_tokens == 1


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
    name = reachable("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = "Repeat this twice: the quick brown fox jumps over the lazy dog."
    chat = AutoTokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True
    )
    expected = greedy(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), chat["input_ids"], 32)
    for draft, floor in (("lookup", 1.2), (name, 3)):
        done = TextGenerator(name, draft=draft, device="cpu").generate(prompt, max_tokens=32, speculation=5)
        assert done.token_ids == expected
        assert done.tokens_per_pass > floor
