"""Backends: the things whose speed is measured."""

from backends.base import (
    Backend,
    BackendError,
    BackendInfo,
    Chunk,
    DraftCounts,
    Request,
    RequestError,
)

__all__ = [
    "Backend",
    "BackendError",
    "BackendInfo",
    "Chunk",
    "DraftCounts",
    "Request",
    "RequestError",
]
