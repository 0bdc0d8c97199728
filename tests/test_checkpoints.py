"""Finding a checkpoint, on disk or on the hub, and saying what it expects."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects
from vla_policies.reference.family import SHIPPED_CHECKPOINT

from vla_runtime import InputError, inspect_policy
from vla_runtime.checkpoints import locate
from vla_runtime.cli import inspect
from vla_runtime.serving.config import make_config

pytestmark = pytest.mark.usefixtures("scratch_folder")
STEP = ["config.json", "model.safetensors", "policy_preprocessor_step_3_normalizer_processor.safetensors"]
NEVER = ["modeling.py", "pytorch_model.bin", "stats.pkl", "checkpoints/000900/training_state/optimizer.safetensors"]
RUN = [f"checkpoints/{step}/pretrained_model/{name}" for step in ("000900", "010000") for name in STEP]


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


@pytest.mark.parametrize(("files", "place"), [(STEP + RUN, "."), (RUN, "checkpoints/010000/pretrained_model")])
def test_a_download_brings_one_checkpoint_and_no_code(files, place, monkeypatch, tmp_path):
    def download(name, revision, **patterns):
        assert (name, revision) == ("me/run", "v2")
        touch(tmp_path / "hub", filter_repo_objects(files + NEVER, **patterns))
        return tmp_path / "hub"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    folder = locate("me/run@v2", weights=False)
    assert (folder, sorted(path.name for path in folder.iterdir())) == (tmp_path / "hub" / place, STEP[::2])
    assert locate("me/run@v2") == folder
    assert list(tmp_path.rglob("model.safetensors")) == [folder / "model.safetensors"]
    assert not any((tmp_path / "hub" / name).exists() for name in NEVER)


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
