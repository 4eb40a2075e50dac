"""Audio files of any format, written by FFmpeg's encoders."""

import av
import numpy as np

CODECS = {
    "wav": "pcm_s16le",
    "aiff": "pcm_s16be",
    "flac": "flac",
    "mp3": "libmp3lame",
    "ogg": "libopus",
    "opus": "libopus",
    "webm": "libopus",
    "mkv": "flac",
    "m4a": "aac",
    "mp4": "aac",
}


def write_audio(path, samples, rate=16000, *, codec=None, video_seconds=0, tags=None, **options):
    """`samples` is (time,) or (time, channels). `options` go to the muxer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    channels = samples.shape[1] if samples.ndim == 2 else 1
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[channels]
    with av.open(str(path), "w", options=options) as container:
        container.metadata.update(tags or {})
        if video_seconds:
            video = container.add_stream("mpeg4", rate=5, width=16, height=16)
        audio = container.add_stream(codec or CODECS[path.suffix[1:].lower()], rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.float32(samples).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*audio.encode(frame), *audio.encode(None)])
        if video_seconds:
            black = np.zeros((16, 16, 3), np.uint8)
            for picture in [*(av.VideoFrame.from_ndarray(black) for _ in range(5 * video_seconds)), None]:
                container.mux(video.encode(picture))
    return path


def noise(seconds, rate=16000, seed=0):
    return np.random.default_rng(seed).uniform(-0.3, 0.3, round(seconds * rate)).astype(np.float32)
