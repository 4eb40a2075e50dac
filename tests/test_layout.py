import ast

import pytest
from conftest import ROOT

LAYERS = ["melenc", "models", "engine", "kernels"]


def imported_layers(path):
    package = ["melenc", *path.relative_to(ROOT).parts[:-1]]
    package = package[1:] if package[1] == "melenc" else package
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            base = [*(package[: len(package) - level + 1] if level else []), *(module.split(".") if module else [])]
            for alias in node.names:
                top, below, *_ = [*base, *alias.name.split("."), ""]
                if top == "melenc":
                    yield below if below in LAYERS else "melenc"


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    for path in (ROOT / layer).rglob("*.py"):
        assert set(imported_layers(path)) <= set(LAYERS[LAYERS.index(layer) :]), path
