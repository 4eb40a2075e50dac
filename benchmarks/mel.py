"""Time `log_mel` on 30 s of samples beside transformers' two extractors, interleaved."""

import argparse
import time
from pathlib import Path

import numpy as np
from encoder import SAMPLE
from tables import print_table
from transformers import WhisperFeatureExtractor

import melenc

ROUNDS = 41


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audio", type=Path, default=SAMPLE, help="speech; it is repeated to fill 30 s")
    samples = np.resize(melenc.load_audio(parser.parse_args().audio), 480_000)
    for n_mels in 80, 128:
        extractor = WhisperFeatureExtractor(feature_size=n_mels)
        calls = {
            "melenc": lambda n=n_mels: melenc.log_mel(samples, n),
            "transformers torch": lambda e=extractor: e._torch_extract_fbank_features(samples[None], "cpu")[0],
            "transformers numpy": lambda e=extractor: e._np_extract_fbank_features(samples[None], "cpu")[0],
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                time.sleep(0.02)  # lets the last one's threads fall asleep
                call()
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
        rows = [
            {
                "runner": name,
                "ms": 1e3 * float(np.median(times[name])),
                "/ melenc": float(np.median(np.divide(times[name], times["melenc"]))),
                "largest difference": float(np.abs(call() - calls["melenc"]()).max()),
            }
            for name, call in calls.items()
        ]
        print_table(f"{n_mels} mels", rows)


if __name__ == "__main__":
    main()
