"""Varied clips for judging accuracy, made from a few speech recordings, and their reference features."""

import hashlib
from pathlib import Path

import numpy as np
from workers import folder_for

RATE = 16_000
WINDOW = 30 * RATE


def varied_clips(recordings: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Twenty clips from up to three recordings, which are reused if there are fewer."""
    a, b, c = (recordings[i % len(recordings)][:WINDOW] for i in range(3))
    rng, seconds = np.random.default_rng(0), np.arange(WINDOW) / RATE

    def noisy(speech: np.ndarray, decibels: float) -> np.ndarray:
        return speech + rng.standard_normal(len(speech)) * speech.std() * 10 ** (-decibels / 20)

    def window(*parts: np.ndarray) -> np.ndarray:
        return np.resize(np.concatenate(parts), WINDOW)

    room = rng.standard_normal(RATE // 4) * np.exp(-np.arange(RATE // 4) / 800) / 20
    clips = {
        "first": a,
        "second": b,
        "third": c,
        "whole window": window(b, c),
        "noise 20 dB": noisy(c, 20),
        "noise 10 dB": noisy(window(a, b), 10),
        "noise 0 dB": noisy(b, 0),
        "two voices": window(b) + window(c),
        "three voices": window(a) / 2 + window(b) + window(c),
        "quiet": b / 100,
        "very quiet": a / 3000,
        "clipped": (c * 30).clip(-1, 1),
        "echoing": np.convolve(b, room)[:WINDOW],
        "hurried": np.interp(np.arange(0, len(c), 1.3), np.arange(len(c)), c),
        "late": np.concatenate([np.zeros(WINDOW - len(a)), a]),
        "one second": b[RATE : 2 * RATE],
        "a syllable": a[RATE // 2 : RATE * 7 // 10],
        "tone": 0.3 * np.sin(2 * np.pi * 440 * seconds[: 10 * RATE]),
        "sweep": 0.3 * np.sin(2 * np.pi * (50 + 120 * seconds) * seconds),
        "silence": np.zeros(WINDOW),
    }
    return {name: clip.astype(np.float32) for name, clip in clips.items()}


def reference_path(model: str, mel: np.ndarray) -> Path:
    return folder_for(model) / f"reference-{hashlib.sha256(mel.tobytes()).hexdigest()[:16]}.npy"


def reference_features(model: str, mel: np.ndarray) -> np.ndarray:
    """The float64 reference's features, kept on disk: the large model takes a while."""
    import melenc

    path = reference_path(model, mel)
    if not path.exists():
        np.save(path, melenc.load(model, precision="reference").encode(mel).astype(np.float32))
    return np.asarray(np.load(path), np.float64)


def error(features: np.ndarray, reference: np.ndarray) -> float:
    return float(np.sqrt(np.square(features - reference).sum() / np.square(reference).sum()))
