"""TOML files, as people save and type them."""

from pathlib import Path

import pytest

from vla_runtime import DecodeError, InputError
from vla_runtime.common.addresses import Address
from vla_runtime.robot import config as robot
from vla_runtime.server import config as serving

LAUNCH = Path(__file__).parents[2] / "launch"
EXAMPLES = {"serve.toml": serving, "so101.toml": robot, "lekiwi.toml": robot}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text((LAUNCH / name).read_text() + "# Grüße", encoding, newline=newline)
    assert EXAMPLES[name].make_config(tmp_path / name, {}) == EXAMPLES[name].make_config(LAUNCH / name, {})


def read(module, tmp_path, text, **given):
    (tmp_path / "config.toml").write_text(text)
    return module.make_config(tmp_path / "config.toml", given)


def test_numbers_and_dotted_names_are_taken_as_meant(tmp_path):
    config = read(robot, tmp_path, 'robot = "r"\nrate_hz = 30.0\n[limits.elbow.pos]\nlow = -1\nhigh = 2.5')
    assert (repr(config.rate_hz), repr(config.limits["elbow.pos"].low)) == ("30", "-1.0")


def test_a_keywords_limit_joins_the_files_however_the_axis_is_spelt(tmp_path):
    config = read(robot, tmp_path, 'robot = "r"\n[limits.elbow.pos]\nlow = -1', limits={"elbow.pos": {"high": 2}})
    assert (config.limits["elbow.pos"].low, config.limits["elbow.pos"].high) == (-1, 2)


def test_an_option_wins_over_the_file_and_the_files_top_is_its_models_default(tmp_path):
    (tmp_path / "run").mkdir()
    text = 'speculation = 4\ndtype = "float16"\npolicy = "run"\n[models.a]\nref = "x"\nspeculation = "off"\ndtype = "y"'
    config = read(serving, tmp_path, text, dtype="float32", model="z")
    assert config.policies == {"run": serving.PolicyConfig(ref=str(tmp_path / "run"), speculation=4, dtype="float32")}
    assert [(own.ref, own.speculation, own.dtype) for own in config.models.values()] == [
        ("x", "off", "float32"),
        ("z", 4, "float32"),
    ]
    assert list(read(serving, tmp_path, text, policy="other").policies) == ["other"]
    both = robot.make_config(LAUNCH / "so101.toml", {"options": {"port": "COM3"}, "task": "wave"})
    assert (both.options["port"], both.options["id"], both.task) == ("COM3", "my_arm", "wave")


@pytest.mark.parametrize(
    ("module", "text", "message"),
    [
        (serving, "bnid = 1", "Unknown key 'bnid'. Did you mean 'bind'?"),
        (serving, "max-robots = 1", "Did you mean 'max_robots'?"),
        (serving, '[polices.a]\nref = "x"', "Did you mean 'policies'?"),
        (serving, '[models.a]\nref = "x"\nkv_cache = 1', "'models.a.kv_cache'. Did you mean 'kv_cache_mb'?"),
        (serving, "[models.a]", "models.a.ref is missing"),
        (serving, '[policies]\nref = "x"', "[policies.NAME]"),
        (serving, "kv_cache_mb = 5", "there is no --model"),
        (serving, 'insecure = "false"', "insecure must be true or false, not 'false'"),
        (serving, "max_robots = 2.5", "must be a whole number"),
        (serving, "text_share = 10", "at most 0.9"),
        (serving, "speculation = 999", "speculation must be"),
        (serving, "format_version = 2", "this release reads 1"),
        (serving, "bind = 127.0.0.1:5570", "not valid TOML"),
        (robot, 'robot = "r"\n[limits.a]\nhihg = 1', "'limits.a.hihg'. Did you mean 'high'?"),
        (robot, 'robot = "r"\n[limits.a]\nlow = nan', "must be a number"),
        (robot, 'robot = "r"\nframes = "png"', "'auto' or 'raw' or 'jpeg'"),
        (robot, 'task = "t"', "robot is missing"),
        (robot, 'robto = "r"', "Did you mean 'robot'?"),
        (robot, 'robot = "r"\nformat_version = true', "must be a whole number, not True"),
        (robot, 'robot = "r"\n[[limits.a]]\nlow = 1', "limits.a must be a table"),
        (robot, 'robot = "r"\nrename_cameras = [["a", "b"]]', "rename_cameras must be a table"),
        (robot, 'robot = "r"\nrename_cameras.a = 0', "rename_cameras.a must be text in quotes"),
        (robot, 'robot = "r"\n[limits.a.pos]\nlow = 1\n[limits."a.pos"]\nhigh = 2', "limits has a.pos twice"),
    ],
)
def test_a_mistake_is_named(tmp_path, module, text, message):
    with pytest.raises((InputError, DecodeError)) as raised:
        read(module, tmp_path, text)
    assert message in str(raised.value)


@pytest.mark.parametrize("typed", ["tcp://127.0.0.1:5570", "127.0.0.1:5570", " LocalHost:5570 ", "5570"])
def test_an_endpoint_as_people_type_it(typed):
    assert Address.parse(typed, "tcp") == ("127.0.0.1", 5570)
