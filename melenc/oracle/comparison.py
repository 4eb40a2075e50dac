"""`compare`: judging the values that another backend computed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..encoder import Encoder
from ..engine.errors import MelencError
from ..engine.reference import workers
from ..loading import load
from . import caveats
from .dumps import MEL_KEY, Dump, opened
from .inputs import one_mel
from .layouts import LAYOUTS, numbers
from .matching import Taps, match
from .ranges import range_warnings
from .report import Report
from .rounding import FORMATS
from .runs import Runs

SAME_MEL = 1e-4  # machines differ by less than this in the mel of one recording


def compare(
    model: Any,
    mel: Any,
    taps: Any,
    *,
    expect: str = "float32",
    names: Mapping[Any, str] | None = None,
    layout: str | None = None,
    progress: bool = True,
) -> Report:
    """Judge the values that another backend computed from `mel`, given the number format that it `expect`s to use.

    `model` is an Encoder or whatever `load` takes. `taps` is a dict, transformers' `hidden_states`, the output alone,
    or the path of an .npz, a .safetensors, a .npy or a folder of .npy files. `names` maps its keys to our taps.
    `layout`, "frames-first" or "channels-first", settles arrays whose shape does not.
    """
    if not isinstance(expect, str) or expect not in FORMATS:
        raise MelencError(f"expect must be one of {', '.join(FORMATS)}, not {expect!r}")
    if layout not in (None, *LAYOUTS):
        raise MelencError(f"layout must be {' or '.join(LAYOUTS)}, not {layout!r}")
    with opened(taps) as dump:
        encoder = model if isinstance(model, Encoder) else load(model, precision="reference")
        mel = one_mel(mel, encoder.model)
        if dump.record:
            _check_recorded_mel(dump, mel)
            layout = LAYOUTS[0]
        readers = {key: read for key, read in dump.readers.items() if key != MEL_KEY}
        found, ignored = match(readers, encoder.model, {} if names is None else names)
        given = Taps(encoder.model, mel, found, layout)
        if given.is_literal and expect == "int8":
            raise MelencError("int8 is simulated on taps only, not on a Core ML program's other variables")
        with workers(encoder.threads) as team, np.errstate(all="ignore"):
            runs = Runs(given, FORMATS[expect], team, progress)
            results = runs.judge()
            trial = runs.diagnose()
    too_few = caveats.too_few_taps(results, given.has_output)
    warnings = [
        *too_few,
        *caveats.of_input(mel),
        *caveats.of_taps(results, expect, given.is_literal),
        *range_warnings(runs.ranges),
    ]
    cause, detail = (trial.cause, trial.mistake.detail) if trial else (None, None)
    return Report(expect, given.seconds, results, cause, detail, not too_few, warnings, ignored, runs.ranges)


def _check_recorded_mel(dump: Dump, mel: np.ndarray) -> None:
    recorded = numbers(dump.readers[MEL_KEY](), MEL_KEY)[0] if MEL_KEY in dump.readers else mel
    if recorded.shape != mel.shape or not np.allclose(recorded, mel, 0, SAME_MEL):
        raise MelencError(f"the trace was made from another input: {dump.record.get('input')!r}")
