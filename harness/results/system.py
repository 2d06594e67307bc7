"""The machine and the software that a run used."""

import ctypes
import ipaddress
import os
import platform
import resource
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import psutil

_PACKAGES = ("loadgen-harness", "mlcommons-loadgen", "numba", "numpy", "tokenizers", "transformers")


def describe_system() -> dict[str, object]:
    return {
        "os": platform.platform(),
        "cpu": _cpu_name(),
        "logical_cpus": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "python": platform.python_version(),
        "packages": {name: _version(name) for name in _PACKAGES},
    }


def release_free_memory() -> None:
    """Have glibc return what was freed. It keeps a thread's, where no other can use it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def peak_rss_mib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20, 1)


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def is_this_machine(url: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(url if "//" in url else f"//{url}").hostname or ""
        if host == "localhost":
            return True
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return False
