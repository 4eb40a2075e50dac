"""Finding the recordings, and giving each a name in the output folder."""

# ruff: noqa: PTH112, PTH114  (pathlib's tests raise where access is denied)
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..engine.errors import MelencError
from .manifest import MANIFEST

RECORDING_SUFFIX = re.compile(
    r"\.(aac|ac3|aif[cf]?|amr|ape|au|caf|flac|m4[ab]|mka|mp[23]|og[ag]|opus|sph|spx|w64|wav|weba|wma|wv"
    r"|3gp|avi|flv|m2?ts|m4v|mkv|mov|mp4|mpe?g|ogv|ts|webm|wmv|npy)",
    re.IGNORECASE,
)


class Recording(NamedTuple):
    path: Path  # as the user knows it
    name: str  # its place in the mirrored tree


def find_recordings(inputs: Sequence[Path], output: Path) -> tuple[list[Recording], list[Path]]:
    """The recordings to encode, and the files of other kinds that the folders hold."""
    output = real(output)
    found: dict[str, Recording] = {}
    others = []
    for root in inputs:
        if not root.exists():
            raise MelencError(f"{root} does not exist")
        if real(root).is_relative_to(output):
            raise MelencError(f"the output folder {output} is also an input, or holds one: {root}")
        for path in _files_under(root, output) if root.is_dir() else [root]:
            if path != root and not RECORDING_SUFFIX.fullmatch(path.suffix) and not os.path.isdir(path):
                others.append(path)
                continue
            name = path.name if path == root else path.relative_to(root).as_posix()
            first = found.setdefault(name, Recording(path, name)).path
            if first != path and real(first) != real(path):
                raise MelencError(f"the names of {first} and {path} collide: give a folder that holds both")
    if not found:
        raise MelencError(f"there is no audio, video or .npy file in {', '.join(map(str, inputs))}")
    return list(found.values()), others


def real(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not raise on a link to itself."""
    return Path(os.path.realpath(path))


def _files_under(root: Path, output: Path) -> Iterator[Path]:
    """Files that are not hidden, in order of name, through links but not round their loops.

    A folder that cannot be listed is yielded as well, to fail like any unreadable file.
    """
    folders: list[tuple[Path, tuple[Path, ...]]] = [(root, (real(root),))]
    while folders:
        folder, ancestors = folders.pop()
        try:
            paths = sorted(folder.iterdir())
        except OSError:
            if folder == root:
                raise
            yield folder
            continue
        if folder != root and folder / MANIFEST in paths:  # another job's features, which would pass for mels
            continue
        inner = []
        for path in paths:
            target = real(path) if os.path.islink(path) else ancestors[-1] / path.name
            if path.name.startswith(".") or target.is_relative_to(output):
                continue
            if not os.path.isdir(path):
                yield path
            elif not any(ancestor.is_relative_to(target) for ancestor in ancestors):
                inner.append((path, (*ancestors, target)))
        folders += reversed(inner)


def check_names(recordings: Sequence[Recording], suffixes: Sequence[str]) -> None:
    """Refuse outputs that would share a name with each other or with a folder."""
    owners = {str(folder): path for path, name in recordings for folder in PurePosixPath(name).parents}
    for path, name in recordings:
        for suffix in suffixes:
            if (owner := owners.setdefault(name + suffix, path)) is not path:
                raise MelencError(f"the names of {owner} and {path} collide in the output {name + suffix}")
