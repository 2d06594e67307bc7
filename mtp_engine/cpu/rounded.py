"""A model's int8 matrices, kept on disk so that only its first start calibrates and rounds."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from mtp_engine.checkpoint import Tensors
from mtp_engine.cpu.buffers import Arena
from mtp_engine.cpu.kernels.memory import source_digest
from mtp_engine.cpu.kernels.simd import LANES
from mtp_engine.cpu.kernels.tile import PANEL
from mtp_engine.cpu.weights import Matrix, take_panels

_FORMAT = source_digest(Path(__file__).parent)


def cache_folder() -> Path:
    """Return the folder of the files. Unlike `Path.home`, this does not fail without a home."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("MTP_ENGINE_CACHE_DIR") or f"{caches}/loadgen-harness/rounded")


class RoundedFile:
    """A zip file, named after the checkpoint's content. Its checksums reveal any damage.

    Its `format` is a hash of the code that wrote it, and any other code replaces it. A link
    named after the checkpoint's inodes and times saves hashing files that have not been touched.
    """

    def __init__(self, tensors: Tensors, storage: int) -> None:
        self._sources = tensors.folder / "config.json", *tensors.shards()
        self._storage = storage
        stats = (path.stat() for path in self._sources)
        marks = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
        self._link = self._named(repr((self._sources, marks)).encode(), "link")

    @cached_property
    def _path(self) -> Path:
        digests = b""
        for path in self._sources:
            with path.open("rb") as file:
                digests += hashlib.file_digest(file, "sha256").digest()
        return self._named(digests, "zip")

    def _named(self, key: bytes, suffix: str) -> Path:
        name = hashlib.sha256(key).hexdigest()[:32]
        return cache_folder() / f"{name}-{self._storage}-x{LANES}.{suffix}"

    def _make_link(self) -> None:
        with suppress(OSError):
            self._link.unlink(missing_ok=True)
            self._link.symlink_to(self._path.name)

    def read(self) -> list[Matrix]:
        """Return the matrices in the order written, or none if the file is not fit to use."""
        if not (matrices := self._read(self._link)) and (matrices := self._read(self._path)):
            self._make_link()
        return matrices

    def _read(self, path: Path) -> list[Matrix]:
        with suppress(Exception), ZipFile(path) as archive:  # damage can raise anything
            index, arena = json.loads(archive.read("index.json")), Arena()
            if index["format"] == _FORMAT:
                shapes = enumerate(index["matrices"])
                return [self._read_matrix(archive, arena, number, each) for number, each in shapes]
        return []

    def _read_matrix(self, archive: ZipFile, arena: Arena, number: int, shape: list[Any]) -> Matrix:
        inputs, count, places, kind = shape
        panels = take_panels(arena, count, places, np.dtype(kind))
        for plane, part in enumerate(panels):
            part.view(np.uint8).ravel()[:] = memoryview(archive.read(f"{number}/{plane}"))
        bias, gains = (
            np.frombuffer(archive.read(f"{number}/{name}"), np.float32)
            for name in ("bias", "gains")
        )
        aligned = arena.take((count, len(bias) // count), np.float32)
        aligned.ravel()[:] = bias
        return Matrix(panels, inputs, aligned, self._storage, np.arange(PANEL), gains)

    def write(self, matrices: Sequence[Matrix]) -> None:
        """Replace the file in one step. A folder that is read-only or full only costs time."""
        folder, name = self._path.parent, self._path.name
        shapes = [(m.inputs, *m.panels.shape[1:3], m.panels.dtype.str) for m in matrices]
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            for unfinished in folder.glob(f"{name}.*"):  # left by a process that was killed
                unfinished.unlink()
            with tempfile.NamedTemporaryFile(dir=folder, prefix=f"{name}.", delete=False) as file:
                try:
                    with ZipFile(file, "w") as archive:
                        index = {"format": _FORMAT, "matrices": shapes}
                        archive.writestr("index.json", json.dumps(index))
                        for number, each in enumerate(matrices):
                            parts = (
                                *enumerate(each.panels),
                                ("bias", each.bias),
                                ("gains", each.gains),
                            )
                            for key, part in parts:
                                archive.writestr(f"{number}/{key}", np.asarray(part).tobytes())
                    file.flush()
                    Path(file.name).replace(self._path)
                    self._make_link()
                finally:
                    Path(file.name).unlink(missing_ok=True)
