import subprocess
import sys
import tomllib

import pytest
from conftest import ROOT

import melenc


def test_every_source_folder_is_packaged():
    packages = set()
    for top in "melenc", "models", "engine", "kernels":
        for path in (ROOT / top).rglob("*.py"):
            packages.add(".".join(["melenc", *path.parent.relative_to(ROOT).parts[top == "melenc" :]]))
    assert packages == set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"])


def test_help_imports_nothing_heavy():
    script = "import atexit, sys, melenc.cli; atexit.register(lambda: print(*sys.modules)); melenc.cli.main(['--help'])"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "melenc.encoder" in modules
    assert not {"numba", "scipy", "av", "torch", "huggingface_hub"} & set(modules)


@pytest.mark.parametrize("name", melenc.__all__)
def test_each_public_name_can_be_the_first_import(name):
    script = f"from melenc import {name}; print({name}.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip().endswith(name)
