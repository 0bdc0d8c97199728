"""Each codec against its family's published arithmetic, and against its own grammar."""

import json

import numpy as np
import pytest
from scipy.fft import dct, idct
from tokenizers import ByteLevelBPETokenizer
from vla_policies.codecs.bins import BinCodec, OpenVlaCodec
from vla_policies.codecs.fast import FastCodec, FastTokenizer
from vla_policies.codecs.grid import Grid
from vla_policies.codecs.integers import IntegerCodec

from vla_runtime.errors import InputError

LOW, HIGH, STEPS = np.array([-2.0, 0.0, 10.0]), np.array([2.0, 1.0, 90.0]), 6
TEXT_IDS = {"digit_ids": [ord(digit) for digit in "0123456789"], "space_id": ord(" "), "end_id": ord("$")}


def wander(seed):
    """[STEPS, 3], from -1 to 1."""
    random = np.random.default_rng(seed)
    return (random.uniform(-1, 1, 3) + random.normal(0, 0.08, (STEPS, 3)).cumsum(axis=0)).clip(-1, 1)


def in_units(values):
    return LOW + (values + 1) / 2 * (HIGH - LOW)


def ids(text):
    return [ord(letter) for letter in text]


def integers(count=1001, **options):
    return IntegerCodec(Grid(LOW, HIGH, count), STEPS, **TEXT_IDS, **options)


STREAMING = {
    "bins": BinCodec(LOW, HIGH, 256, STEPS),
    "shared bins": BinCodec(LOW, HIGH, 64, STEPS, first_id=900, shared=True),
    "openvla": OpenVlaCodec(LOW, HIGH, chunk_steps=STEPS),
    "integers": integers(),
    "integers after a space": integers(512, leading_space=True),
    "few integers": integers(7),
}


@pytest.mark.parametrize("codec", STREAMING.values(), ids=STREAMING)
def test_first_steps_are_a_prefix_that_the_grammar_allows_and_that_streams(codec):
    for seed in range(20):
        actions = in_units(wander(seed))
        tokens = codec.encode(actions)
        whole = codec.decode(tokens)
        assert (np.abs(whole - actions) <= codec.grid.width * 0.5001).all()
        assert all(token in codec.allowed(tokens[:index]) for index, token in enumerate(tokens))
        assert not codec.allowed(tokens)
        for steps in range(STEPS + 1):
            prefix = codec.encode(actions[:steps])
            assert prefix == tokens[: len(prefix)]
            assert np.array_equal(codec.decode(prefix), whole[:steps])
            assert len(codec.decode(prefix[:-1])) == max(steps - 1, 0)  # an open number could still grow


@pytest.mark.parametrize("codec", STREAMING.values(), ids=STREAMING)
def test_whatever_the_grammar_allows_is_a_chunk_within_the_range(codec):
    random = np.random.default_rng(0)
    for _ in range(30):
        tokens = []
        while allowed := codec.allowed(tokens):
            tokens.append(allowed[random.integers(len(allowed))])
        actions = codec.decode(tokens)
        assert actions.shape == (STEPS, 3) and (actions >= LOW - 1e-9).all() and (actions <= HIGH + 1e-9).all()


def test_openvla_bins_are_numpys_digitize_from_the_end_of_the_vocabulary():
    codec, edges = STREAMING["openvla"], np.linspace(-1, 1, 256)
    values = np.concatenate([np.random.default_rng(0).uniform(-1.2, 1.2, (300, 3)), [[-1, 1, 1]]])
    tokens = 32000 - np.digitize(values.clip(-1, 1), edges)
    assert codec.encode(in_units(values)) == tokens.ravel().tolist()
    centres = ((edges[:-1] + edges[1:]) / 2)[(31999 - tokens).clip(0, 254)]
    np.testing.assert_allclose(codec.decode(tokens.ravel().tolist()), in_units(centres), atol=1e-9)
    with pytest.raises(ValueError, match="bins"):
        codec.decode([31743, 31999, 31999])


def test_vla0_rounds_to_whole_numbers_and_vla0_smol_takes_bin_centres():
    values = wander(1)
    numbers = np.rint((values + 1) / 2 * 1000).astype(int).ravel()
    assert integers().encode(in_units(values)) == ids(" ".join(map(str, numbers)) + "$")

    edges = np.linspace(-1 - 1e-6, 1 + 1e-6, 513)
    grid = Grid(in_units(edges[0]), in_units(edges[-1]), 512, centres=True)
    smol, numbers = IntegerCodec(grid, STEPS, **TEXT_IDS, leading_space=True), np.searchsorted(edges, values) - 1
    tokens = ids("".join(f" {number}" for number in numbers.ravel()) + "$")
    assert smol.encode(in_units(values)) == tokens
    np.testing.assert_allclose(smol.decode(tokens), in_units((edges[numbers] + edges[numbers + 1]) / 2))


def test_a_strict_grammar_closes_a_number_that_cannot_grow_and_a_loose_one_lets_it_fail():
    strict, loose = integers(), integers(strict=False)
    assert strict.allowed(ids("100")) == ids("0 ")
    assert strict.allowed(ids("101")) == strict.allowed(ids("0")) == ids(" ")
    assert strict.allowed(ids("5 " * 17 + "999")) == ids("$")
    assert loose.allowed(ids("101")) == ids("0123456789 ")
    for text in ("1010", "00000"):
        assert not loose.allowed(ids(text))
        with pytest.raises(ValueError, match="0 to 1000"):
            loose.decode(ids(text))


@pytest.mark.parametrize("text", ["1  2", " 1", "1 2 3$", "1 -2", "5 " * 18, "5 " * 17 + "5$5"])
def test_text_that_is_no_chunk_does_not_decode(text):
    with pytest.raises(ValueError):
        integers().decode(ids(text))


@pytest.mark.parametrize(("low", "high", "count"), [([0], [1, 2], 9), ([1], [0], 9), ([0], [np.nan], 9), ([0], [1], 1)])
def test_a_grid_needs_a_range_for_each_axis(low, high, count):
    with pytest.raises(ValueError):
        Grid(low, high, count)


def characters(values):
    return "".join(chr(int(c) + 354) for c in np.around(dct(values, axis=0, norm="ortho") * 10).ravel())


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A tokenizer folder as FAST's are saved. With their `min_token`, each coefficient takes two bytes."""
    folder, bpe = tmp_path_factory.mktemp("fast"), ByteLevelBPETokenizer()
    bpe.train_from_iterator([characters(wander(seed)) for seed in range(200)], vocab_size=300, show_progress=False)
    bpe.save(str(folder / "tokenizer.json"))
    (folder / "processor_config.json").write_text(json.dumps({"scale": 10, "min_token": -354}), encoding="utf-8-sig")
    (folder / "processing_action_tokenizer.py").write_text("raise SystemExit('remote code ran')")
    ends = {"first_id": 5000, "descending": True, "lead_ids": [7, 8], "end_id": 9}
    return bpe, FastCodec(FastTokenizer.load(folder), (LOW + HIGH) / 2, (HIGH - LOW) / 2, STEPS, **ends)


def test_fast_is_scipys_cosine_transform_through_the_bpe(published):
    bpe, codec = published
    for seed in range(1000, 1030):
        values = wander(seed)
        tokens = [7, 8, *(5000 - code for code in bpe.encode(characters(values)).ids), 9]
        assert codec.encode(in_units(values)) == tokens
        rounded = idct(np.around(dct(values, axis=0, norm="ortho") * 10) / 10, axis=0, norm="ortho")
        np.testing.assert_allclose(codec.decode(tokens), in_units(rounded), atol=1e-9)
        for cut, token in enumerate(tokens):
            assert token in codec.allowed(tokens[:cut]) and not len(codec.decode(tokens[:cut]))
            assert codec.finish(tokens[:cut], codec.transform(in_units(values))) == tokens[cut:]
        assert not codec.allowed(tokens)


def test_fast_refuses_a_wrong_count_broken_bytes_and_first_steps(published):
    bpe, codec = published
    text = characters(wander(0))

    def spelt(text):
        return [7, 8, *(5000 - code for code in bpe.encode(text).ids)]

    with pytest.raises(ValueError, match="15 coefficients, not 18"):
        codec.decode([*spelt(text[:-3]), 9])
    assert not codec.allowed(spelt(text + text[0]))
    with pytest.raises(ValueError, match="19 coefficients, not 18"):
        codec.decode(spelt(text + text[0]))
    with pytest.raises(ValueError, match="bytes"):
        codec.decode([*spelt(text[:-1]), 5000 - bpe.token_to_id("Å"), 9])
    with pytest.raises(ValueError, match="codes"):
        codec.decode([7, 8, 5001, 9])
    with pytest.raises(ValueError, match="whole chunks"):
        codec.encode(in_units(wander(0))[:2])


def test_a_fitted_fast_tokenizer_encodes_chunks_unlike_any_it_saw():
    tokenizer = FastTokenizer.fit([wander(seed) / 10 for seed in range(50)], codes=300)
    codec = FastCodec(tokenizer, [0] * 3, [1] * 3, STEPS, first_id=1, end_id=0)
    for values in (-np.ones((STEPS, 3)), np.random.default_rng(0).choice([-1.0, 1.0], (STEPS, 3))):
        assert np.abs(codec.decode(codec.encode(values)) - values).max() < 0.13


@pytest.mark.parametrize("settings", [None, "{", '{"scale": 10}', '{"scale": 0, "min_token": 0}'])
def test_a_folder_that_is_no_fast_tokenizer_is_named(tmp_path, settings):
    if settings:
        (tmp_path / "processor_config.json").write_text(settings)
    with pytest.raises(InputError, match=r"processor_config\.json.*FAST"):
        FastTokenizer.load(tmp_path)


@pytest.mark.parametrize(("said", "wanted"), [([1, 10], 12), ([1], 11)], ids=["a minus", "an early end"])
def test_a_model_is_not_made_to_invent_a_number(said, wanted):
    ids = {"digit_ids": range(10), "space_id": 10, "end_id": 11, "minus_id": 12}
    codec = IntegerCodec(Grid([0], [1], 100), 3, **ids, strict=False, may_end_early=True)
    assert (wanted in codec.allowed(said), codec.allowed([*said, wanted])) == (True, ())
    with pytest.raises(ValueError, match="has no place"):
        codec.decode([*said, wanted])
