"""Run ONNX Runtime's operator test files on the reference and the kernels, or time a benchmark file's cases."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from ..cases.files import read_cases
from ..cases.running import STATUSES, Outcome, run_case
from ..engine.errors import MelencError
from ..engine.runtime import check_options, default_threads
from ..terminal import printable

FORMAT_VERSION = 1
TOLERANCE = 1e-4  # that of the files' own runner on a CPU; on a GPU it allows 1e-3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="a .jsonc test file or a .bench.json")
    parser.add_argument("--preset", help="run only the benchmarks with this preset: smoke, model or stress")
    parser.add_argument("--tolerance", type=float, default=TOLERANCE, help="absolute; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--threads", type=int, help="default: every core that this process may use")


def _summary(outcomes: dict[str, Outcome]) -> str:
    first, *others = outcomes.values()
    if all(outcome == first for outcome in others):
        return first.detail
    return "; ".join(f"{name}: {outcome.detail or outcome.status}" for name, outcome in outcomes.items())


def run(arguments: Namespace) -> int:
    check_options("accurate", "cpu", arguments.threads)
    if not 0 <= arguments.tolerance < math.inf:
        raise MelencError(f"the tolerance must be finite and not negative, not {arguments.tolerance}")
    cases = [(path, index, case) for path in arguments.files for index, case in enumerate(read_cases(path))]
    chosen = [(path, index, case) for path, index, case in cases if arguments.preset in (None, case.preset)]
    if not chosen:
        raise MelencError(f"no case has the preset {arguments.preset!r}")
    records, counts = [], Counter[str]()
    for path, index, case in chosen:
        outcomes = run_case(case, arguments.threads or default_threads(), arguments.tolerance)
        status = min((outcome.status for outcome in outcomes.values()), key=STATUSES.index)
        counts[status] += 1
        record = {"file": str(path), "index": index, "name": case.name, "operator": case.operation.operator}
        results = {name: {"status": x.status, "detail": x.detail, **x.figures} for name, x in outcomes.items()}
        records.append({**record, "status": status, **results})
        if not arguments.json:
            line = f"{status:11} {path.name} {index}  {case.name}  {_summary(outcomes)}"
            print(printable(line.rstrip()), flush=True)
    if arguments.json:
        print(json.dumps({"format_version": FORMAT_VERSION, "counts": counts, "cases": records}, indent=1))
    else:
        print(", ".join(f"{counts[status]} {status}" for status in reversed(STATUSES) if counts[status]))
    return 1 if counts["error"] or counts["mismatch"] else 0
