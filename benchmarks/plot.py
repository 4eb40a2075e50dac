"""Plot error against time from the JSON that encoder.py wrote."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

SHAPES = {"melenc": "*", "openvino": "o", "torch": "s", "compile": "D", "onnxruntime": "^", "ctranslate2": "v"}
COLOURS = {"accurate": "crimson", "fast": "darkorange", "float32": "navy", "bf16": "teal", "int8": "grey"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    models = {name: tables for path in args.reports for name, tables in json.loads(path.read_text())["models"].items()}

    figure, legend = Figure((3 * len(models) + 2, 3.6), layout="constrained"), {}
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, (model, tables) in zip(panels, models.items(), strict=True):
        for row in tables["runners"]:
            runtime, kind = row["runner"].split("-")
            size = 160 if runtime == "melenc" else 36
            legend[row["runner"]] = axes.scatter(row["ms"], row["error"], size, COLOURS[kind], marker=SHAPES[runtime])
        axes.set(title=model.rpartition("/")[2], xscale="log", yscale="log", xlabel="ms per 30 s window")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("error against float64")
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
