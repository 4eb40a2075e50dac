"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ..engine.errors import MelencError
from ..engine.lazy import lazy

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
LARGEST_JSON = 64 << 20
LFS_POINTER = b"version https://git-lfs"


def first_words(error: BaseException) -> str:
    """Another library's message, fit for one line of ours."""
    return " ".join(str(error).split())[:200] or type(error).__name__


class Folder:
    def __init__(self, path: Path) -> None:
        self.folder = path
        self.origin: tuple[str, str | None] = str(path), None

    def __str__(self) -> str:
        return self.origin[0]

    def holds(self, name: str) -> bool:
        """Whether the file is on disk. A broken link counts, so that it is reported and not passed over."""
        return os.path.lexists(self.folder / name)

    def has(self, name: str) -> bool:
        return self.holds(name)

    def lacks(self, what: str) -> MelencError:
        return MelencError(f"{self} has no {what}")

    def fetch(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise self.lacks(name)
        with open(path, "rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise MelencError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        return path

    def json(self, name: str) -> dict[str, Any]:
        path = self.fetch(name)
        if path.stat().st_size > LARGEST_JSON:
            raise MelencError(f"{path} is larger than the {LARGEST_JSON >> 20} MiB allowed for a JSON file")
        try:
            value = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise MelencError(f"{path} cannot be read as JSON: {error}") from error
        if not isinstance(value, dict):
            raise MelencError(f"{path} holds no JSON object")
        return value


class HubRepository(Folder):
    """One commit of a repository, in the hub's cache. Only the files that are asked for are downloaded.

    The one request that a cached model needs is for the commit that a branch or a tag names today.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import snapshot_download  # slow to import
        from tqdm.auto import tqdm

        class Quiet(tqdm):  # type: ignore[type-arg]
            def __init__(self, iterable: Any = None, **options: Any) -> None:
                super().__init__(iterable, disable=True)

        wanted = [CONFIG, ADAPTER_CONFIG]
        try:
            folder = snapshot_download(name, revision=revision, allow_patterns=wanted, tqdm_class=Quiet)
        except Exception as error:  # the hub's, the HTTP client's and the disk's errors have no common base
            raise MelencError(f"{name} is no folder, and cannot be had from the hub: {first_words(error)}") from error
        super().__init__(Path(folder))
        self.origin, self._trouble = (name, self.folder.name), ""

    @lazy
    def _listing(self) -> set[str]:
        from huggingface_hub import model_info

        try:
            # Unlike `list_repo_files`, this does not spend half a minute on retries when there is no network.
            return {file.rfilename for file in model_info(self.origin[0], revision=self.origin[1]).siblings or ()}
        except Exception as error:  # offline, what is in the cache is all there is
            self._trouble = f" in the cache, and the hub cannot be reached: {first_words(error)}"
            return set()

    def has(self, name: str) -> bool:
        return self.holds(name) or name in self._listing

    def lacks(self, what: str) -> MelencError:
        return super().lacks(what + self._trouble)

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        if name not in (CONFIG, ADAPTER_CONFIG) and not self.holds(name) and self.has(name):
            try:
                hf_hub_download(self.origin[0], name, revision=self.origin[1])
            except Exception as error:
                raise MelencError(f"{self}'s {name} cannot be had from the hub: {first_words(error)}") from error
        return super().fetch(name)


def locate(source: str | os.PathLike[str], revision: str | None) -> tuple[Folder, str | None]:
    """The folder or repository that a source names, and the file in it if it names one."""
    if revision is not None and not isinstance(revision, str):
        raise MelencError(f"revision must be the name of a branch, a tag or a commit, not {revision!r}")
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111  Path.expanduser raises for an unknown user
    if os.fspath(source) and path.exists():
        if revision is not None:
            raise MelencError(f"revision is for hub names, but {source} is a path")
        return (Folder(path), None) if path.is_dir() else (Folder(path.parent), path.name)
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise MelencError(f"{source!s:.300} is neither a checkpoint's path nor a hub name such as openai/whisper-tiny")
    return HubRepository(source, revision), None
