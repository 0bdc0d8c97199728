"""Encodes one camera's pictures for one episode, and keeps their statistics."""

import contextlib
import io
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from lerobot.configs import rgb_encoder_defaults
from lerobot.datasets.compute_stats import DEFAULT_QUANTILES, auto_downsample_height_width
from lerobot.datasets.video_utils import get_video_info
from PIL import Image

LEVELS = 256


def to_png(image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


class VideoFile:
    """Has LeRobot's settings. LeRobot's own streaming encoder can hang on a failed write, or return half a video."""

    def __init__(self, path: Path, shape: tuple[int, ...], rate_hz: int) -> None:
        self._path = path
        self._config = rgb_encoder_defaults()
        self._time_base = Fraction(1, rate_hz)
        self._frames = 0
        self._container = av.open(str(path), "w", format="mp4", options={"movflags": "faststart"})
        options = self._config.get_codec_options(as_strings=True)
        self._stream: Any = self._container.add_stream(self._config.vcodec, rate_hz, options=options)
        self._stream.pix_fmt = self._config.pix_fmt
        self._stream.height = shape[0]
        self._stream.width = shape[1]
        self._stream.time_base = self._time_base

    def add(self, image: np.ndarray) -> None:
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
        frame.pts = self._frames
        frame.time_base = self._time_base
        self._frames += 1
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> dict[str, Any]:
        """Returns what info.json says of such a video."""
        self._container.mux(self._stream.encode())
        self._container.close()
        info = dict(get_video_info(self._path, self._config))
        av.logging.set_level(None)  # LeRobot has just turned FFmpeg's log on, which would print into the status line.
        return info

    def abandon(self) -> None:
        # The AV1 encoder complains on standard error if it is closed with frames inside.
        with contextlib.suppress(av.FFmpegError):
            self._stream.encode()
        with contextlib.suppress(av.FFmpegError):
            self._container.close()


class PixelStats:
    """A histogram of each colour gives all of LeRobot's statistics, and need not keep the pictures."""

    def __init__(self) -> None:
        self._counts = np.zeros((3, LEVELS), np.int64)

    @property
    def pixels(self) -> int:
        return int(self._counts[0].sum())

    def add(self, image: np.ndarray) -> None:
        for counts, colour in zip(self._counts, auto_downsample_height_width(image.transpose(2, 0, 1)), strict=True):
            counts += np.bincount(colour.ravel(), minlength=LEVELS)

    def summary(self, count: int) -> dict[str, np.ndarray]:
        """`count` is this episode's weight among the others."""
        levels = np.linspace(0, 1, LEVELS)
        shares = self._counts / self.pixels
        mean = shares @ levels
        below = self._counts.cumsum(axis=1)
        ranks = {"min": 1, "max": self.pixels} | {f"q{round(q * 100):02d}": q * self.pixels for q in DEFAULT_QUANTILES}
        stats = {name: levels[(below >= rank).argmax(axis=1)] for name, rank in ranks.items()}
        stats["mean"] = mean
        stats["std"] = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
        return {name: value.reshape(3, 1, 1) for name, value in stats.items()} | {"count": np.array([count])}
