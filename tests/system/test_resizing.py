"""A camera of another size than the policy's."""

from dataclasses import replace

import numpy as np
import pytest
from probes import Stamper
from small_robot import GREY, Wide, corner_pixel

from vla_runtime import InputError, PolicyClient
from vla_runtime.common.resizing import choose_policy, resize


@pytest.mark.parametrize(("how", "pixel"), [("stretch", GREY // 2), ("crop", GREY), ("pad", 0)])
def test_the_policy_sees_the_frame_resized_as_asked(endpoint, how, pixel):
    assert corner_pixel(endpoint, resize_cameras=how) == pixel


def test_earlier_frames_are_resized_too(endpoint):
    assert corner_pixel(endpoint, resize_cameras="crop", rename_cameras={"top": "past"}) == GREY


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "stamper"}, r"\(24, 32\).*\(48, 128\).*--resize-cameras"),
        ({"resize_cameras": True}, "must be stretch, crop or pad"),
        ({"resize_cameras": "pad", "policy": "stampr"}, "no policy 'stampr'"),
        ({"resize_cameras": "pad", "rename_cameras": {"top": "side"}}, "Cameras can be renamed"),
    ],
)
def test_nothing_is_resized_on_a_guess(endpoint, options, message):
    with pytest.raises(InputError, match=message):
        PolicyClient(endpoint, Wide.spec, "go", **options)


def test_policies_that_differ_only_in_size_must_be_named_and_any_size_stays_the_cameras():
    served = {"small": Stamper.spec, "any": replace(Stamper.spec, cameras={"top": (0, 0)})}
    with pytest.raises(InputError, match="Several policies fit"):
        choose_policy(Wide.spec, served, None)
    assert choose_policy(Wide.spec, served, "any") == ("any", Wide.spec)


def test_crop_and_pad_keep_the_centre_and_the_proportions():
    frame = np.full((40, 80, 3), 50, np.uint8)
    frame[12:28, 32:48] = 250
    for how, first, last in [("crop", 6, 13), ("pad", 8, 11)]:
        rows, columns = np.nonzero(resize(frame, (20, 20), how)[..., 0] > 150)
        assert (rows.min(), rows.max()) == (columns.min(), columns.max()) == (first, last)
