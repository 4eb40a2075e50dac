"""Show a model's inputs, outputs, architecture, ops before and after the rewrites, weights and FLOPs."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Mapping

from ..inspection import inspect
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--json", action="store_true", help="print the same facts as JSON")


def _section(title: str, rows: Mapping[str, str]) -> None:
    print(title)
    width = max(map(len, rows), default=0)
    for name, value in rows.items():
        print(f"  {name:{width}}  {value}")


def _counted(title: str, counts: Counter[str]) -> None:
    width = len(f"{counts.total():,}")
    _section(f"{title}: {counts.total():,}", {name: f"{count:{width},}" for name, count in counts.most_common()})


def run(arguments: Namespace) -> int:
    found = inspect(arguments.model)
    if arguments.json:
        print(json.dumps({"format_version": 1, **vars(found)}, indent=2))
        return 0
    _section("Inputs", found.inputs)
    _section("Outputs", found.outputs)
    _section("Architecture" if found.architecture else "Architecture: not an encoder", found.architecture)
    _counted("Ops before the rewrites", found.ops_before)
    _counted("Ops after the rewrites", found.ops_after)
    _counted("Of those, without a kernel and run in NumPy", found.ops_in_numpy)
    _counted("Weight bytes", found.weight_bytes)
    print(f"FLOPs: {found.flops / 1e9:,.2f} G")
    return 0
