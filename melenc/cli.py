"""The `melenc` command. Exit status: 0 success, 1 something that was checked failed, 2 unusable input."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import commands
from .engine.errors import MelencError
from .terminal import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MelencError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="melenc", description="Whisper-style audio encoders on NumPy and Numba.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    argv = sys.argv[1:] if argv is None else argv
    names = [module.name for module in pkgutil.iter_modules(commands.__path__) if module.name != "options"]
    for name in [argv[0]] if argv and argv[0] in names else names:  # a command imports no other
        command = importlib.import_module(f"{commands.__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    try:
        arguments = parser.parse_args(argv)
        return int(arguments.run(arguments))
    except (MelencError, OSError) as error:
        print("melenc:", printable(" ".join(str(error).splitlines())), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
