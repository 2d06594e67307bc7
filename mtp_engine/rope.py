"""Rotary position embedding: the frequencies under each kind of scaling, and the angle table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtp_engine.types import Floats


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position, for each pair of a head's elements."""
    gain: float = 1.0


def read_rope(
    raw: Mapping[str, Any], head_dim: int, max_positions: int, partial: float | None = None
) -> tuple[Rope, int]:
    """Read a config.json's RoPE settings, and the number of positions that they support.

    `partial` is the default share of a head that rotates, in a family that has such a setting.
    """
    given = {**(raw.get("rope_parameters") or {}), **(raw.get("rope_scaling") or {})}
    share = given.get("partial_rotary_factor", raw.get("partial_rotary_factor")) or partial or 1
    if share != 1 and partial is None:
        raise NotImplementedError("the cpu runner has no partial_rotary_factor for this family")
    head_dim = int(head_dim * share)
    if not 0 < share <= 1 or head_dim % 2 or not head_dim:
        raise ValueError(f"a partial_rotary_factor of {share} does not rotate whole pairs")
    theta = float(given.get("rope_theta") or raw.get("rope_theta") or 10000)
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    base = np.reciprocal(np.float32(theta) ** exponents, dtype=np.float32)
    trained = given.get("original_max_position_embeddings") or max_positions
    gain = 1.0
    match given.get("rope_type") or given.get("type") or "default":
        case "default" | "dynamic":  # dynamic scaling starts only beyond max_positions
            frequencies = base
        case "linear":
            frequencies = base / given["factor"]
        case "llama3":
            low, high = given["low_freq_factor"], given["high_freq_factor"]
            turns = base * (trained / math.tau)
            frequencies = _blend(base, given["factor"], kept=(turns - low) / (high - low))
        case "yarn":
            factor = given.get("factor") or max_positions / trained
            frequencies = _blend(base, factor, _yarn_kept(given, head_dim, theta, trained))
            gain = given.get("attention_factor") or _yarn_gain(given, factor)
            max_positions = max(max_positions, int(trained * factor))
        case other:
            raise NotImplementedError(f"the cpu runner has no RoPE scaling {other}")
    return Rope(tuple(frequencies.tolist()), gain), max_positions


def _blend(base: Floats, factor: float, kept: Floats) -> Floats:
    """Slow each frequency by `factor`, except for the share of it that is `kept`."""
    kept = np.clip(kept, 0, 1)
    return np.asarray(base * kept + base / factor * (1 - kept), np.float32)


def _yarn_kept(given: Mapping[str, Any], head_dim: int, theta: float, trained: int) -> Floats:
    def pair_turning(turns: float) -> float:
        """Return the index of the pair that turns this often over the trained length."""
        return head_dim / 2 * math.log(trained / (turns * math.tau), theta)

    fast, slow = (
        pair_turning(given.get("beta_fast") or 32),
        pair_turning(given.get("beta_slow") or 1),
    )
    if given.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, head_dim - 1)
    return 1 - (np.arange(head_dim // 2, dtype=np.float32) - fast) / ((slow - fast) or 1e-3)


def _yarn_gain(given: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if given.get("mscale") and given.get("mscale_all_dim"):
        return float((1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"]))
    return 1 + growth


def rotations(rope: Rope, positions: int) -> Floats:
    """Tabulate each position's cosines, then sines. Angles are float32, as in training."""
    angles = np.outer(np.arange(positions, dtype=np.float32), np.array(rope.frequencies, "f"))
    table: Floats = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(rope.gain)
    return table
