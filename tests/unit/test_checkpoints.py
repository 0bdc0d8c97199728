"""Finding a checkpoint, on disk or on the hub, and saying what it expects."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import are_progress_bars_disabled, filter_repo_objects
from vla_policies.reference.family import SHIPPED_CHECKPOINT

from vla_runtime import InputError, inspect_policy
from vla_runtime.cli import inspect
from vla_runtime.common.checkpoints import locate
from vla_runtime.engine.loading import load_policy
from vla_runtime.server.config import make_config

pytestmark = pytest.mark.usefixtures("scratch_folder")
STEP = ["config.json", "model.safetensors", "policy_preprocessor_step_3_normalizer_processor.safetensors"]
NEVER = ["modeling.py", "pytorch_model.bin", "stats.pkl", "checkpoints/000900/training_state/optimizer.safetensors"]
RUN = [f"checkpoints/{step}/pretrained_model/{name}" for step in ("000900", "010000") for name in STEP]


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Puts a folder on the hub as me/run@v2. Gives a list that gets, for each look-up, whether it showed its bars."""

    def publish(source):
        def download(name, revision, **patterns):
            assert (name, revision) == ("me/run", "v2")
            files = [path.relative_to(source).as_posix() for path in source.rglob("*.*")]
            for file in filter_repo_objects(files, **patterns):
                (tmp_path / "hub" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / file, tmp_path / "hub" / file)
            bars.append(not are_progress_bars_disabled())
            return tmp_path / "hub"

        bars = []
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return bars

    return publish


@pytest.mark.parametrize(("files", "place"), [(STEP + RUN, "."), (RUN, "checkpoints/010000/pretrained_model")])
def test_a_download_brings_one_checkpoint_and_no_code(files, place, publish, tmp_path):
    touch(Path("run"), files + NEVER)
    publish(Path("run"))
    location, cache = locate("me/run@v2"), tmp_path / "hub"
    assert (location.folder, sorted(path.name for path in location.folder.iterdir())) == (cache / place, STEP[::2])
    location.fetch_weights()
    assert list(cache.rglob("model.safetensors")) == [location.folder / "model.safetensors"]
    assert not any((cache / name).exists() for name in NEVER)


def test_loading_looks_up_the_small_files_once_and_quietly(publish):
    bars = publish(SHIPPED_CHECKPOINT)
    assert load_policy("me/run@v2").spec.cameras == {"front": (72, 128)}
    assert bars == [False, not are_progress_bars_disabled()]


@pytest.mark.parametrize("sharded", [False, True])
def test_weights_that_were_left_on_the_hub_are_no_problem(publish, sharded):
    run = shutil.copytree(SHIPPED_CHECKPOINT, Path("run"))
    weights = run / "model.safetensors"
    if sharded:
        weights = weights.rename(run / "model-00001-of-00001.safetensors")
        (run / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": weights.name}}))
    publish(run)
    assert inspect_policy("me/run@v2")["problems"] == inspect_policy("run")["problems"] == ()
    weights.unlink()
    assert f"{weights.name} is missing" in inspect_policy("run")["problems"][0]


@pytest.mark.parametrize(
    ("ref", "cause"),
    [
        ("runs/a/b", "There is no folder runs/a/b"),
        ("empty", "no config.json. Name a checkpoint's folder"),
        ("llama/config.json", "is a file"),
        ("llama", "no known family .* A llama model needs a vla_policy.json"),
        ("toys:Clockwork", "nothing to inspect"),
    ],
)
def test_what_is_no_checkpoint_is_explained(ref, cause):
    Path("empty").mkdir(), Path("llama").mkdir()
    Path("llama/config.json").write_text(json.dumps({"model_type": "llama"}), "utf-8-sig")
    with pytest.raises(InputError, match=cause):
        inspect_policy(ref)


def test_inspect_says_what_is_expected_and_what_is_wrong():
    assert "front (72x128)" in inspect.show(inspect_policy("reference"))
    shutil.copytree(SHIPPED_CHECKPOINT, "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    manifest = Path("copy/vla_policy.json")
    manifest.write_text(manifest.read_text().replace('"front"', '"\\u001b[2Jfront"'))
    text = inspect.show(inspect_policy("copy"))
    assert ("?[2Jfront" in text, "has no weights" in " ".join(text.split())) == (True, True)


def test_a_policy_option_joins_those_of_the_file():
    Path("lab/data").mkdir(parents=True)
    Path("lab/serve.toml").write_text('[policies.arm]\nref = "act"\npolicy_options = {dataset = "data", seed = 3}')
    config = make_config("lab/serve.toml", {"policy_options": {"seed": 1}})
    assert config.policies["arm"].policy_options == {"dataset": "lab/data", "seed": 1}
