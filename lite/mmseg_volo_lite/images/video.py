"""Video files, frame by frame, through OpenCV."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import WriteError, replacing_path, spelt_in_utf8

_USUAL_RATE = 25.0


class Video:
    """Iterating gives each frame as (H, W, 3) RGB, upright."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with spelt_in_utf8(path) as alias:
            self._capture = cv2.VideoCapture(str(alias), cv2.CAP_FFMPEG)
        if not self._capture.isOpened():
            raise UserError(f"{path} cannot be read as a video. Save it as H.264 in MP4.")
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # not every release's default
        self.frames = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate < 1000 else _USUAL_RATE

    def __iter__(self) -> Iterator[np.ndarray]:
        done = 0
        try:
            while (read := self._capture.read())[0]:
                done += 1
                yield cv2.cvtColor(read[1], cv2.COLOR_BGR2RGB)
        finally:
            self._capture.release()
        # Some containers only estimate their count from the duration.
        if not done or done < 0.9 * self.frames - 2:
            raise UserError(
                f"{self.path} ends after {done} of its {self.frames} frames, so it is damaged or "
                "cut short. The frames before that have their masks."
            )


class VideoWriter:
    """Takes (H, W, 3) RGB frames of one size."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path, self._rate = path, rate
        self._writer: cv2.VideoWriter | None = None
        self._frames = 0

    def add(self, frame: np.ndarray) -> None:
        # The encoder would drop the last row or column of an odd side.
        frame = np.pad(frame, [(0, side % 2) for side in frame.shape[:2]] + [(0, 0)], "edge")
        if self._writer is None:
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
            self._writer = cv2.VideoWriter(str(self._path), cv2.CAP_FFMPEG, codec, self._rate, size)
            if not self._writer.isOpened():
                raise UserError(f"OpenCV cannot write a video of {size} in {self._path.parent}.")
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        self._frames += 1

    def close(self) -> None:
        if self._writer:
            self._writer.release()

    def is_whole(self) -> bool:
        """Whether the closed file lists every frame. OpenCV does not report a failed write."""
        written = cv2.VideoCapture(str(self._path), cv2.CAP_FFMPEG)
        frames = written.get(cv2.CAP_PROP_FRAME_COUNT)
        written.release()
        return frames == self._frames


@contextmanager
def writing_video(path: Path, rate: float, note: str) -> Iterator[VideoWriter]:
    """An MP4 file that appears once it is whole, with `note` in a box that players skip."""
    with replacing_path(path) as partial:
        writer = VideoWriter(partial, rate)
        try:
            yield writer
        finally:
            writer.close()
        if not writer.is_whole():
            raise WriteError.at(path)
        with partial.open("ab") as file:
            file.write(struct.pack(">I4s", 8 + len(note), b"free") + note.encode())
