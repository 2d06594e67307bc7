"""Synthetic images for `bench`."""

import io
import re
from dataclasses import dataclass

import numpy as np

from dataset.types import DatasetError, Message
from loadgen_harness.media import Media, data_url, with_images
from loadgen_harness.spec import WorkloadSpec

_DEFAULT_SIZE = "512x512"
_LONGEST_SIDE = 8192
_CELL = 16
"""The pixels between random colours. Pure noise would make files far larger than photographs."""


@dataclass(frozen=True, slots=True)
class SyntheticImages:
    count: int
    width: int
    height: int

    def added_to(self, messages: list[Message]) -> list[Message]:
        """Add new images to the last user message."""
        last = max(at for at, message in enumerate(messages) if message["role"] == "user")
        images = [self._make() for _ in range(self.count)]
        return [*messages[:last], with_images(messages[last], images), *messages[last + 1 :]]

    def _make(self) -> Media:
        """Make a JPEG with no seed: servers cache images by their content, from run to run."""
        from PIL import Image

        shape = (self.height // _CELL + 2, self.width // _CELL + 2, 3)
        colours = Image.fromarray(np.random.default_rng().integers(0, 256, shape, np.uint8))
        colours.resize((self.width, self.height)).save(file := io.BytesIO(), "JPEG", quality=90)
        return Media(data_url(file.getvalue(), "image/jpeg"), "synthetic", "image/jpeg")


def synthetic_images(spec: WorkloadSpec) -> SyntheticImages | None:
    """Check --images and --image-size. Return None if neither is given."""
    if spec.images is None and spec.image_size is None:
        return None
    size = re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", (spec.image_size or _DEFAULT_SIZE).lower())
    sides = [int(size[1]), int(size[2] or size[1])] if size else [0]
    if min(sides) < _CELL or max(sides) > _LONGEST_SIDE:
        raise DatasetError(
            f"--image-size needs a width and a height from {_CELL} to {_LONGEST_SIDE}, "
            f"such as 1280x720, not {spec.image_size!r}"
        )
    images = SyntheticImages(spec.images or 1, *sides)
    if images.count * images.width * images.height > _LONGEST_SIDE**2:  # Hundreds are made ahead.
        raise DatasetError(
            f"a request's images may have {_LONGEST_SIDE**2:,} pixels in all. "
            "Lower --images or --image-size"
        )
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise DatasetError("synthetic images need the `images` extra: pip install pillow") from None
    return images
