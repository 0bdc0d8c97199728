"""LeRobot's calibration files, as people save and edit them."""

import json

import pytest

from vla_runtime import InputError
from vla_runtime.robot.drivers import make_driver

pytest.importorskip("lerobot")
MOTOR = {"id": 1, "drive_mode": 0, "homing_offset": -1470, "range_min": 1024, "range_max": 3072}


def driver_for(tmp_path, text, encoding="utf-8"):
    (tmp_path / "arm.json").write_text(text, encoding, newline="\r\n")
    return make_driver(
        "so101_follower", {"port": str(tmp_path / "port"), "id": "arm", "calibration_dir": str(tmp_path)}
    )


@pytest.mark.parametrize(("encoding", "number"), [("utf-8-sig", int), ("utf-16", float), ("utf-8", str)])
def test_a_file_gives_the_same_range_however_it_was_saved(tmp_path, encoding, number):
    text = json.dumps({"shoulder_pan": {key: number(value) for key, value in MOTOR.items()}}, indent=4)
    driver = driver_for(tmp_path, text, encoding)
    assert driver.spec.axes[0].high == pytest.approx(90, abs=0.1)
    assert repr(vars(driver._robot.calibration["shoulder_pan"])) == repr(MOTOR)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"gripper": MOTOR | {"drive_mode": None}}), "gripper.drive_mode must be a whole number, not None"),
        (json.dumps({"gripper": MOTOR | {"range_mx": 1}}), "Did you mean 'range_max'"),
        (json.dumps({"gripper": {"id": 1}}), "gripper.drive_mode is missing"),
        (json.dumps({"homing_offset": [0, 0]}), "homing_offset must be a table"),
        ("[]", "a table for each motor"),
        ('{\n"gripper": {},\n}', r"not valid JSON.*line \d"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError, match=f"arm.json.*{message}"):
        driver_for(tmp_path, text)
