"""The first audio stream of a file, through PyAV."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import IO

import av
import numpy as np
from av.container import InputContainer

from .audio import MOST_CHANNELS, PIECE, RATES, File
from .engine.errors import MelencError
from .truncation import Tally

MP3_TAGS = (b"ID3", b"TAG", b"APETAGEX")


def decode(source: File) -> Iterator[tuple[np.ndarray, int]]:
    """Pieces of float32 (time, channels), each with its rate. If audio is missing, the last step raises."""
    with _opened(source) as (file, container):
        frames = _frames(file, container)
        for (rate, layout, _), run in groupby(frames, lambda f: (f.sample_rate, f.layout, f.format.name)):
            if rate not in RATES:
                raise MelencError(f"its sample rate is {rate}, outside {RATES[0]} to {RATES[-1]}")
            if layout.nb_channels > MOST_CHANNELS:
                raise MelencError(f"it has {layout.nb_channels} channels, more than {MOST_CHANNELS}")
            to_float = av.AudioResampler("flt")
            for frame in _joined(run):
                for interleaved in to_float.resample(frame):
                    yield interleaved.to_ndarray().reshape(interleaved.samples, -1), rate


def stated_seconds(source: File) -> float:
    """The length that the file's header gives or FFmpeg guesses from its size; 0 if there is none."""
    with _opened(source, max_probe_packets="1") as (_, container):
        return max(0, container.duration or 0) / av.time_base


@contextmanager
def _opened(source: File, **options: str) -> Iterator[tuple[IO[bytes], InputContainer]]:
    """The file and its container. Whatever goes wrong while they are open is reported under the file's name."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", "the file object")
    try:
        with ExitStack() as stack:
            file = stack.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
            if not isinstance(file.read(0), bytes):
                raise MelencError("it is open as text, not with 'rb'")
            if _is_seekable(file):
                file.seek(0)  # FFmpeg seeks by absolute positions
            # FFmpeg gets an open file and no protocols: a name or a playlist must not make it fetch anything.
            container = stack.enter_context(av.open(file, "r", options={"protocol_whitelist": "none", **options}))
            if not container.streams.audio:
                raise MelencError("it has no audio stream")
            yield file, container
    except (av.FFmpegError, ValueError) as error:
        raise MelencError(f"{name} cannot be decoded as audio: {getattr(error, 'strerror', error)}") from error
    except OSError as error:
        raise MelencError(f"{name} cannot be read: {error.strerror or error}") from error


def _is_seekable(file: IO[bytes]) -> bool:
    return hasattr(file, "seekable") and file.seekable()


def _frames(file: IO[bytes], container: InputContainer) -> Iterator[av.AudioFrame]:
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        raise MelencError("FFmpeg has no decoder for its audio")
    if stream.codec_context.name == "flac":
        stream.codec_context.options = {"err_detect": "crccheck+explode"}  # by default its checksums are ignored
    tally, skipped_audio = Tally(container), False
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # An MP3 is bare frames, so tags and padding reach the decoder too. Only junk amid the audio is a loss.
            if container.format.name != "mp3":
                raise tally.damaged() from None
            skipped_audio |= tally.decoded > 0 and not bytes(packet).startswith(MP3_TAGS)
            continue
        if frames and skipped_audio:
            raise tally.damaged()
        tally.add(packet, frames)
        yield from frames
    tally.check(file if _is_seekable(file) else None)


def _joined(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Fewer and longer frames: converting each of a codec's own would cost more than decoding it."""
    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # the queue refuses timestamps with gaps
        fifo.write(frame)
        while piece := fifo.read(PIECE):
            yield piece
    if rest := fifo.read():
        yield rest
