"""The drafters for each codec, and the replay of recorded episodes that scores them."""

import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from vla_policies.codecs import fitting
from vla_policies.codecs.bins import BinCodec, OpenVlaCodec
from vla_policies.codecs.grid import Grid
from vla_policies.codecs.integers import IntegerCodec

from vla_runtime.bench import recorded
from vla_runtime.bench.recorded_actions import read_episodes
from vla_runtime.cli.main import main
from vla_runtime.errors import InputError
from vla_runtime.speculation.drafters.actions import ActionDrafters
from vla_runtime.speculation.drafters.lookup import LookupDrafter
from vla_runtime.speculation.sequence import Sequence

LOW, HIGH = np.array([-1.0, -1.0, 0.0]), np.array([1.0, 1.0, 5.0])
NOTHING = np.empty((0, 3))


def motion(seed, steps=16):
    """Slow waves within the range."""
    random = np.random.default_rng(seed)
    waves = np.sin(random.uniform(0, 7, 3) + np.arange(steps)[:, None] * random.uniform(0.02, 0.15, 3))
    return LOW + (0.5 + 0.45 * waves) * (HIGH - LOW)


def drafter_for(codec, previous, played=None):
    return ActionDrafters(codec, previous.shape[1]).for_chunk(previous, played)


def column(*values):
    return np.array(values, dtype=float)[:, None]


def after(*tokens):
    return Sequence(prompt=[0], max_tokens=99, output=list(tokens))


def text(letters):
    return [ord(letter) for letter in letters]


def digits(axes=1, **options):
    grid = Grid([0] * axes, [1000] * axes, 1001)
    return IntegerCodec(grid, 16, digit_ids=text("0123456789"), space_id=ord(" "), end_id=ord("$"), **options)


@pytest.fixture(scope="module")
def codecs():
    return {
        "bins": fitting.bins(LOW, HIGH, 16),
        "openvla": OpenVlaCodec(LOW, HIGH, chunk_steps=16),
        "integers": fitting.integers(LOW, HIGH, 16),
        "strict integers": IntegerCodec(
            Grid(LOW, HIGH, 512, centres=True), 16, digit_ids=range(10), space_id=10, end_id=11, leading_space=True
        ),
        "fast": fitting.fast(LOW, HIGH, 16, [motion(seed) for seed in range(100, 130)]),
    }


@pytest.mark.parametrize("name", ["bins", "openvla", "integers", "strict integers", "fast"])
def test_a_previous_chunk_that_is_right_is_drafted_whole_and_part_of_one_helps(codecs, name):
    codec, passes = codecs[name], np.zeros(3)
    for seed in range(5):
        target = codec.encode(actions := motion(seed))
        for index, previous in enumerate((actions, actions[:12], NOTHING)):
            sequence = recorded.replay(codec, target, drafter_for(codec, previous), len(target))
            assert sequence.output == target
            passes[index] += sequence.passes
    assert passes[0] == 5 < passes[1] < 0.8 * passes[2]


def test_bins_move_on_from_the_last_verified_value():
    drafter, sequence = drafter_for(BinCodec([0], [255], 256, 16), column(10, 12, 15, 18)), after(20)
    assert drafter.propose(sequence, 5).tokens == [22, 25, 28, 31, 34]  # the old moves, then the same pace
    sequence.output.append(23)
    drafter.observe(sequence, [23, 27])  # after seeing 22 and 25: moves of 1 and 2
    assert drafter.propose(sequence, 2).tokens == [24, 26]


def test_a_target_that_ignores_wrong_drafts_is_guessed_by_its_levels():
    drafter, sequence = drafter_for(BinCodec([0], [255], 256, 16), column()), after()
    target = [100, 102, 104, 104, 90, 95, 80]
    for done in (1, 2):
        assert drafter.propose(sequence, 6).tokens[0] != target[done - 1]
        sequence.output = target[:done]
        drafter.observe(sequence, target[done:])
    assert drafter.propose(sequence, 5).tokens == target[2:]


def test_played_steps_give_the_first_step_and_its_pace_and_a_twitch_is_not_repeated():
    codec = BinCodec([0], [255], 256, 16, first_id=1000)
    assert drafter_for(codec, column(), column(0, 235, 240, 245)).propose(after(), 3).tokens == [1250, 1255, 1255]
    assert drafter_for(codec, column(), column(50, 50, 51)).propose(after(), 2).tokens == [1051, 1051]


def test_digits_go_on_from_the_nearest_number_that_fits_and_learn_past_a_miss():
    drafter = drafter_for(digits(), column(497, 497, 497))
    assert drafter.propose(after(*text("497 5")), 7).tokens == text("00 500 ")
    assert drafter.propose(after(*text("99 1")), 3).tokens == text("00 ")  # a longer number is nearer than 19

    drafter, sequence = drafter_for(digits(), column(497, 497, 497)), after(*text("497 "))
    assert drafter.propose(sequence, 8).tokens == text("497 497 ")
    sequence.output += text("491")
    drafter.observe(sequence, text(" 494 "))  # three below what it was shown
    assert drafter.propose(sequence, 5).tokens == text(" 488 ")


def test_fast_finds_its_place_again_after_a_miss(codecs):
    codec, actions = codecs["fast"], motion(0)
    target = codec.encode(actions + np.array([0.05, 0, 0]))  # only the first coefficient differs
    first = next(cut for cut in range(len(target)) if len(codec.known(target[:cut])))
    drafter = drafter_for(codec, actions)
    assert drafter.propose(after(), 99).tokens[:first] != target[:first]
    assert recorded.replay(codec, target, drafter, 99).passes < len(target) / 2


@pytest.mark.parametrize("name", ["integers", "fast"])
def test_output_that_is_spoilt_gets_no_draft(codecs, name):
    assert drafter_for(codecs[name], motion(0)).propose(after(3, 99_999), 8).tokens == []


def test_a_codec_with_only_the_three_methods_is_probed():
    class Plain:
        def __init__(self, codec):
            self.encode, self.decode, self.allowed = codec.encode, codec.decode, codec.allowed

    assert drafter_for(Plain(BinCodec([0], [255], 256, 16)), column(7, 9)).propose(after(), 2).tokens == [7, 9]
    assert isinstance(drafter_for(Plain(digits()), column(7, 9)), LookupDrafter)


def save(folder, episodes, in_one_file=False):
    """As LeRobot's version 2 lays episodes out, or its version 3."""
    (folder / "data/chunk-000").mkdir(parents=True)
    tables = [
        pyarrow.table({"action": one.tolist(), "episode_index": [number] * len(one), "frame_index": range(len(one))})
        for number, one in enumerate(episodes)
    ]
    for number, table in enumerate([pyarrow.concat_tables(tables)] if in_one_file else tables):
        parquet.write_table(table, folder / f"data/chunk-000/{'file-' if in_one_file else 'episode_'}{number}.parquet")
    return str(folder)


def replayed(folder, **options):
    rows = recorded.measure(on_progress=lambda *_: None, dataset=folder, **options)["replay"]
    return {(row["codec"], row["drafter"]): row["tokens_per_pass"] for row in rows}


@pytest.mark.parametrize("in_one_file", [False, True])
def test_episodes_are_read_from_both_layouts(tmp_path, in_one_file):
    episodes = [motion(seed, 20 + seed) for seed in range(4)]
    read = read_episodes(save(tmp_path, episodes, in_one_file), 3)
    assert all(np.array_equal(one, other) for one, other in zip(read, episodes[:3], strict=True))


def test_the_replay_gives_each_codec_beside_its_baseline(tmp_path, capsys):
    folder = save(tmp_path / "set", [*(motion(seed, 50) for seed in range(3)), motion(9, 5)])
    assert main(["bench", "actions", "--dataset", folder, "--out", str(tmp_path / "run"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    rates = {(row["codec"], row["drafter"]): row["tokens_per_pass"] for row in result["replay"]}
    assert (result["episodes"], result["chunks"], result["replay"][0]["tokens_per_chunk"]) == (3, 9, 48)
    assert rates["bins", "repeat"] < rates["bins", "action"] < rates["bins", "action, played"]
    assert rates["integers", "action"] > 1.5 * rates["integers", "lookup"]
    assert rates["fast", "action, played"] > rates["fast", "lookup"]


def test_noise_cannot_be_drafted_so_nothing_leaks_and_stillness_can(tmp_path):
    random = np.random.default_rng(0)
    noise = save(tmp_path / "noise", [random.uniform(size=(64, 3)) for _ in range(2)])
    assert max(replayed(noise, codecs=["bins"]).values()) < 1.04
    still = save(tmp_path / "still", [np.full((16, 3), value) for value in (1.0, 2.0, 3.0)])
    # The first step's three values are misses, but for the lowest episode's; then five tokens a pass.
    assert replayed(still, codecs=["bins"], depths=[4])["bins", "action"] == 3 * 48 / (10 + 12 + 12)


def test_a_bpe_is_never_fitted_on_the_episode_that_it_spells(tmp_path, monkeypatch):
    episodes, spelt = [motion(seed) for seed in range(7)], []

    def watched(low, high, chunk_steps, others):
        codec = fitting.bins(low, high, chunk_steps)

        def encode(actions, encode=codec.encode):
            if len(actions) == chunk_steps:
                spelt.append(any(np.array_equal(actions, other) for other in others))
            return encode(actions)

        codec.encode = encode
        return codec

    monkeypatch.setattr(fitting, "fast", watched)
    replayed(save(tmp_path, episodes), codecs=["fast"])
    assert spelt == [False] * 7


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "no data/"),
        ([motion(0, 15)], "no episode of 16"),
        ([motion(0)], "second episode"),
        ([motion(0), motion(0) * np.nan], "finite"),
        ([motion(0), motion(0)[:, :2]], "as many"),
    ],
)
def test_a_recording_that_cannot_be_replayed_is_named(tmp_path, episodes, message):
    with pytest.raises(InputError, match=message):
        replayed(save(tmp_path, episodes))


def test_a_truncated_file_and_options_of_the_other_kind_of_run_are_named(tmp_path, capsys):
    folder = save(tmp_path, [motion(0)])
    (tmp_path / "data/chunk-000/episode_0.parquet").write_text("version https://git-lfs")
    for arguments, message in [
        (["--dataset", folder], "episode_0.parquet"),
        (["--dataset", folder, "--policy", "reference"], "Leave out --policy"),
        (["--fast-tokenizer", folder], "Leave out --fast-tokenizer"),
    ]:
        assert main(["bench", "actions", *arguments]) == 2
        assert message in capsys.readouterr().err


def test_a_codec_that_refuses_values_beyond_its_range_gets_the_lookup_drafter():
    class Strict(BinCodec):
        def encode(self, actions):
            assert ((actions >= LOW) & (actions <= HIGH)).all()
            return super().encode(actions)

    assert isinstance(ActionDrafters(Strict(LOW, HIGH, 64, 16), 3).for_chunk(NOTHING), LookupDrafter)


def test_tokens_may_be_integers_of_numpy():
    codec = BinCodec(LOW, HIGH, 64, 16)
    tokens = codec.encode(motion(0))
    drafts = []
    for kind in (int, np.int64):
        drafter = ActionDrafters(codec, 3).for_chunk(motion(1))
        sequence = Sequence(prompt=[0], max_tokens=48, output=list(map(kind, tokens[:6])))
        drafter.propose(sequence, 6)
        drafter.observe(sequence, list(map(kind, tokens[6:12])))
        drafts.append(drafter.propose(sequence, 6).tokens)
    assert drafts[0] == drafts[1]
