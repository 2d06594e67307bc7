"""Find a model's files, on disk or on the hub, and read its configuration and tensors."""

import fnmatch
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from mtp_engine.types import Floats, ModelError

GENERATION, TOKENIZER_FILES = "generation_config.json", ("tokenizer_config.json", "tokenizer.json")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"
"""Some published draft heads come only in this form."""
_FLOAT_TYPES = ("bfloat16", "float16", "float32")


def locate(
    name: str, revision: str | None = None, *, or_pickle: bool = False, config_only: bool = False
) -> Path:
    """Return a model's folder. One in the hub's cache is used without asking the hub."""
    if Path(name).is_dir():
        if revision:
            raise ModelError(f"--revision is for a model on the hub, and {name} is a folder")
        return Path(name)
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            from huggingface_hub import hf_hub_download

            config = hf_hub_download(name, "config.json", revision=revision)
        folder = Path(config).parent
        if not (config_only or _has_weights(folder, or_pickle)):
            _download_weights(name, folder, or_pickle)
        return folder
    except Exception as error:  # the hub client's errors have no common base
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ModelError(
            f"{name} is neither a folder nor a model available on the hub ({reason}). Check the "
            f"name{' and --revision' if revision else ''}, and log in to the hub if it is gated."
        ) from error


def commit_of(name: str, folder: Path) -> str | None:
    """Return the commit that `locate` found on the hub, or None for a user's own folder."""
    return None if Path(name).is_dir() else folder.name


def names_stop_tokens(folder: Path) -> bool:
    """Tell whether there is a generation_config.json that is more than a copy of config.json."""
    path = folder / GENERATION
    return path.exists() and not read_json(path).get("_from_model_config")


def fetch_stop_tokens(name: str, folder: Path) -> list[str]:
    """Get the files that name a hub model's stop tokens. Warn of any that cannot be had."""
    if Path(name).is_dir() or names_stop_tokens(folder):
        return []
    for file in (GENERATION, *TOKENIZER_FILES):
        try:
            _download_if_exists(name, folder, file)
        except Exception:  # the hub client's errors have no common base
            return [
                f"the cache lacks {file} of {name}, and the hub does not answer for it, so replies "
                "may run past a stop token. Run once with access to the hub"
            ]
        if names_stop_tokens(folder):
            break
    return []


def _download_weights(name: str, folder: Path, or_pickle: bool) -> None:
    """Download a cached model's weights, each file by its name.

    `snapshot_download` would return an incomplete folder when the hub cannot list the files.
    """
    from huggingface_hub import HfApi, hf_hub_download

    if _download_if_exists(name, folder, _INDEX):
        files = [str(shard.relative_to(folder)) for shard in _shards(folder)]
    elif _download_if_exists(name, folder, _WEIGHTS):
        return
    else:
        listed = HfApi().list_repo_files(name, revision=folder.name)
        files = fnmatch.filter(listed, "model*.safetensors")
    for file in files:
        hf_hub_download(name, file, revision=folder.name)
    if or_pickle and not files:
        _download_if_exists(name, folder, _PICKLE)


def _download_if_exists(name: str, folder: Path, file: str) -> bool:
    """Download a file into a cached model's folder. Return whether the model has that file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    try:
        # The cache also records that the hub has no such file.
        if try_to_load_from_cache(name, file, revision=folder.name) is None:
            hf_hub_download(name, file, revision=folder.name)
    except EntryNotFoundError as error:
        # The client wraps a mirror's plain 404 in the same error as a failed connection.
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if response is None or response.status_code != HTTPStatus.NOT_FOUND:
            raise
    return (folder / file).exists()


def _has_weights(folder: Path, or_pickle: bool) -> bool:
    if shards := _shards(folder):
        return all(shard.exists() for shard in shards)
    return or_pickle and (folder / _PICKLE).exists()


def _shards(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        names = read_json(folder / _INDEX).get("weight_map", {}).values()
        return [folder / name for name in sorted(set(names))]
    single = folder / _WEIGHTS
    return [single] if single.exists() else sorted(folder.glob("*.safetensors"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


@dataclass(frozen=True, slots=True, eq=False)
class Tensors:
    """The tensors of a folder, read one at a time so that only one copy of a model is in memory."""

    folder: Path
    _files: Mapping[str, Path | NDArray[Any]]
    _prefix: str = ""
    _renamed: Mapping[str, str] = field(default_factory=dict)
    _seen: set[str] = field(default_factory=set)
    """The names that were read, through this or any view of it."""

    @classmethod
    def open(cls, folder: Path, *, or_pickle: bool = False) -> "Tensors":
        files: dict[str, Path] = {}
        for shard in _shards(folder):
            try:
                with safe_open(shard, "np") as opened:
                    files |= dict.fromkeys(opened.keys(), shard)
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {shard} ({error}). Download it again.") from error
        if not files and or_pickle and (folder / _PICKLE).exists():
            return cls(folder, _unpickle(folder / _PICKLE))
        if not files:
            raise ModelError(f"{folder} has no .safetensors weights. Save it in that format.")
        return cls(folder, files)

    def under(self, prefix: str) -> "Tensors":
        return replace(self, _prefix=self._prefix + prefix)

    def renaming(self, starts: Mapping[str, str]) -> "Tensors":
        """Return a view in which a name that starts with a key is stored under that key's value."""
        return replace(self, _renamed=starts)

    def names(self) -> list[str]:
        """List the full stored names of the tensors under this view's prefix."""
        return sorted(name for name in self._files if name.startswith(self._prefix))

    def unread(self) -> list[str]:
        return [name for name in self.names() if name not in self._seen]

    def _stored(self, name: str) -> str:
        for start, stored in self._renamed.items():
            if (self._prefix + name).startswith(start):
                return stored + (self._prefix + name).removeprefix(start)
        return self._prefix + name

    def prefix_of(self, ending: str) -> str | None:
        """Return the prefix of the first tensor name that ends with `ending`."""
        names = sorted(name for name in self._files if name.endswith(ending))
        return names[0].removesuffix(ending) if names else None

    def shards(self) -> list[Path]:
        return _shards(self.folder)

    def file_bytes(self) -> int:
        return sum(shard.stat().st_size for shard in self.shards())

    def require_plain_floats(self) -> None:
        """Refuse 8-bit floats: they mean nothing without scales, yet would be converted."""
        for shard in _shards(self.folder):
            with safe_open(shard, "np") as opened:
                for name in opened.keys():  # noqa: SIM118
                    if (kind := opened.get_slice(name).get_dtype()).startswith("F8"):
                        raise ModelError(f"{shard}: {name} is {kind}, which the engine cannot read")

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._files

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        """Read a floating-point tensor as stored, and check its shape if one is given."""
        return self._read(name, _FLOAT_TYPES, shape or None)

    def vector(self, name: str, size: int) -> Floats:
        return self.read(name, size).astype(np.float32)

    def linear(self, name: str, outputs: int, depth: int) -> tuple[NDArray[Any], Floats]:
        """Read a linear layer's weight and bias. A missing bias is zero."""
        has_bias = f"{name}.bias" in self
        bias = self.vector(f"{name}.bias", outputs) if has_bias else np.zeros(outputs, np.float32)
        return self.read(f"{name}.weight", outputs, depth), bias

    def integers(self, name: str) -> NDArray[np.int64]:
        return self._read(name, ("int64", "int32"), None).astype(np.int64).ravel()

    def _read(
        self, name: str, types: tuple[str, ...], shape: tuple[int, ...] | None
    ) -> NDArray[Any]:
        name = self._stored(name)
        self._seen.add(name)
        if name not in self._files:
            raise ModelError(f"{self.folder} lacks the tensor {name}")
        source, where = self._files[name], f"{self.folder}: {name}"
        tensor = _load(source, name) if isinstance(source, Path) else source
        if tensor.dtype.name not in types:
            raise ModelError(f"{where} is {tensor.dtype.name}, not {' or '.join(types)}")
        if shape is not None and tensor.shape != shape:
            raise ModelError(
                f"{where} has shape {list(tensor.shape)}, but config.json needs {list(shape)}"
            )
        return tensor


def _load(path: Path, name: str) -> NDArray[Any]:
    with safe_open(path, "np") as opened:
        try:
            tensor: NDArray[Any] = opened.get_tensor(name)
        except (AttributeError, TypeError, SafetensorError) as error:  # NumPy lacks its type
            kind = opened.get_slice(name).get_dtype()
            raise ModelError(f"{path}: {name} is {kind}, which the engine cannot read") from error
    return tensor


def _unpickle(path: Path) -> dict[str, NDArray[Any]]:
    try:
        import torch
    except ImportError:
        raise ModelError(f"reading {path} needs torch: `pip install torch`") from None
    try:
        return {
            name: t.view(torch.uint16).numpy().view(bfloat16)
            if t.dtype == torch.bfloat16
            else t.numpy()
            for name, t in torch.load(path, map_location="cpu", weights_only=True).items()
        }
    except Exception as error:  # a pickle can fail in any way
        raise ModelError(f"cannot read {path} as plain tensors. Download it again.") from error
