"""Noticing that a file holds less audio than it says. FFmpeg decodes what is there and reports nothing."""

import os
import re
from collections.abc import Iterable
from typing import IO

import av
from av.container import InputContainer

from .engine.errors import MelencError

SLACK_SECONDS = 0.1  # some headers count the codec's delay and padding
SLACK_BYTES = 64  # and some count themselves as data
# What programs that write to a pipe give as the length of a WAV's data.
UNKNOWN_WAV_SIZES = (range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32))
LONGEST_OGG_PAGE = 27 + 255 + 255 * 255


class Tally:
    """What has been decoded of a container's first audio stream, to hold against what the file says."""

    def __init__(self, container: InputContainer) -> None:
        self._container, self._stream = container, container.streams.audio[0]
        self._format = container.format.name.split(",")[0]
        self._stated = float((self._stream.duration or 0) * (self._stream.time_base or 0))
        self._stated_bytes = self._stated * (self._stream.codec_context.bit_rate or 0) / 8  # before decoding resets it
        self._first_byte = 0
        self._last_tick = 0  # where the last packet ends
        self.decoded = 0.0  # seconds

    def add(self, packet: "av.Packet[av.AudioStream]", frames: Iterable[av.AudioFrame]) -> None:
        if packet.size:
            self._first_byte = self._first_byte or packet.pos or 0
            self._last_tick = (packet.pts or 0) + (packet.duration or 0)
        for frame in frames:
            self.decoded += frame.samples / max(1, frame.sample_rate)

    def damaged(self) -> MelencError:
        return MelencError(f"it is truncated or damaged after {self.decoded:.1f} s")

    def check(self, file: IO[bytes] | None) -> None:
        """Raise if audio is missing. `file` is None if it cannot seek, which leaves WAV, MP3 and Ogg less checked."""
        if not self.decoded:
            raise MelencError("it holds no samples")
        if self._missing_seconds() > SLACK_SECONDS or (file and self._is_cut(file)):
            raise MelencError(f"it is truncated or damaged: only {self.decoded:.1f} s of it can be decoded")

    def _missing_seconds(self) -> float:
        if self._format in ("flac", "aiff", "ogg"):
            return self._stated - self.decoded
        if self._format in ("mov", "matroska"):  # a video's audio may have gaps, so the last timestamp counts
            end = float(self._last_tick * (self._stream.time_base or 0))
            return (self._stated or self._matroska_seconds()) - max(end, self.decoded)
        return 0

    def _matroska_seconds(self) -> float:
        if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self._stream.metadata.get("DURATION", "")):
            return 3600 * float(clock[1]) + 60 * float(clock[2]) + float(clock[3])
        return (self._container.duration or 0) / av.time_base if len(self._container.streams) == 1 else 0

    def _is_cut(self, file: IO[bytes]) -> bool:
        """For formats whose length FFmpeg takes from the file's size or last page, which a cut changes too."""
        size = file.seek(0, os.SEEK_END)
        present = size - self._first_byte
        if self._format == "wav":
            file.seek(max(0, self._first_byte - 8))
            is_data, stated = file.read(4) == b"data", int.from_bytes(file.read(4), "little")
            is_known = is_data and not any(stated in sizes for sizes in UNKNOWN_WAV_SIZES)
            return is_known and stated > present + SLACK_BYTES
        if self._format == "mp3":  # a length that was guessed from the size cannot exceed the size
            return self._stated_bytes > present + SLACK_BYTES and self._stated > self.decoded + SLACK_SECONDS
        if self._format == "ogg":  # a page is 27 bytes, the last of them a count; that many lengths; the data
            file.seek(max(0, size - LONGEST_OGG_PAGE))
            tail = file.read()
            page = tail[max(0, tail.rfind(b"OggS\0")) :]
            return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
        return False
