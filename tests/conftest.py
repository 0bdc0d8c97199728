import os
import tempfile
from contextlib import suppress
from pathlib import Path

import forks
import pytest

# Triton reads this once, when it is first imported. The second device is the one that Windows gives to its Linux.
if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
    os.environ.setdefault("TRITON_INTERPRET", "1")

from processes import ANY_PORTS, serving

# Engines and robots keep an event log there by default, and the tests' do not belong among the user's.
STATE_FOLDER = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["XDG_STATE_HOME"] = STATE_FOLDER.name

pytest.register_assert_rewrite(
    "cuda_engine_checks", "cuda_flow_checks", "lerobot_cases", "cuda_operation_checks", "cuda_vision_checks"
)

with suppress(ImportError):  # tests/gpu runs without hypothesis.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=[*HealthCheck]
    )
    settings.load_profile("seeded")

POLICIES = """
max_robots = 64
[policies]
stamper.ref = "probes:Stamper"
reference.ref = "reference"
garbled.ref = "probes:garbled"
so101.ref = "toys:So101"
lekiwi.ref = "toys:LeKiwi"
historian.ref = "probes:Historian"
"""

# These files take longest, in this order. A worker that began one of them last would keep the others waiting.
LONGEST = [
    "test_cluster.py",
    "test_cli.py",
    "test_cuda_compile.py",
    "test_lerobot_fast_paths.py",
    "test_bench.py",
    "test_faults.py",
    "test_metaworld.py",
    "test_recording.py",
    "test_recording_crashes.py",
    "test_docs.py",
    "test_tutorial.py",
    "test_server.py",
    "test_training.py",
    "test_vision.py",
    "test_gateways.py",
    "test_api.py",
    "test_fault_schedules.py",
    "test_token_runner.py",
]


def pytest_configure(config):
    # Otherwise xdist would hand out the files by how many tests they have.
    config.option.loadscopereorder = False
    config.addinivalue_line("markers", "metaworld: test_metaworld.py runs these beside Meta-World's own MuJoCo")


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        ranks = {name: rank for rank, name in enumerate(LONGEST)}
        items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture
def forked_children(monkeypatch):
    """The engines and the writers that this process starts are forks, which need not wait for torch to import."""
    monkeypatch.setattr("vla_runtime.common.children.Popen", forks.Popen)


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def engine_process(tmp_path_factory):
    (config := tmp_path_factory.mktemp("engine") / "serve.toml").write_text(POLICIES)
    with serving("--config", str(config), *ANY_PORTS) as process:
        yield process


@pytest.fixture
def endpoint(engine_process):
    return engine_process.ready["bind"]
