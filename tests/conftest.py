import pytest
from hypothesis import HealthCheck, settings
from processes import ANY_PORTS, serving

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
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
