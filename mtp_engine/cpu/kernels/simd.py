"""A float32 vector as wide as the host's registers, as a Numba type."""

import math
import operator
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

from mtp_engine.cpu.kernels.memory import FLOAT, call, pointer_to, primitive

_ARM_FEATURES = {"asimddp": "+dotprod", "bf16": "+bf16"}
"""By Linux's names. LLVM does not look for these."""


def _features() -> frozenset[str]:
    if config.CPU_FEATURES is not None:  # NUMBA_CPU_FEATURES, which Numba then compiles for
        return frozenset(config.CPU_FEATURES.split(","))
    found = set(get_host_cpu_features().split(","))
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        found.add("+dotprod")
    if platform.machine() == "aarch64":
        with suppress(OSError):
            words = Path("/proc/cpuinfo").read_text().split()
            found |= {feature for word, feature in _ARM_FEATURES.items() if word in words}
    return frozenset(found)


FEATURES = _features()

_WIDTH = os.environ.get("MTP_ENGINE_VECTOR_WIDTH") or ("16" if "+avx512f" in FEATURES else "8")
if _WIDTH not in ("8", "16"):
    raise ValueError(f"MTP_ENGINE_VECTOR_WIDTH is {_WIDTH!r}. Set it to 8 or 16, or unset it.")
LANES = int(_WIDTH)
"""Floats in a vector: one AVX-512 or AVX2 register, or two NEON registers.

Either width runs on any CPU, since LLVM splits a vector that is wider than the registers."""
VECTOR_BYTES = LANES * FLOAT
_CONVERTS_HALVES = platform.machine() != "x86_64" or "+f16c" in FEATURES

I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)
_ROUNDER = FLOATS(1.5 * 2**23)
"""Adding it leaves the nearest integer in the low bits."""
_LARGEST_FP16 = FLOATS(65504.0)
LEAST_BFLOAT = 2.0**-50
"""A dot product's smaller operands are made zero. Then no sum is a denormal, which x86 flushes."""


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = VectorType()


def emit_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(pointer_to(builder, address, FLOATS), align=1)


def emit_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, pointer_to(builder, address, FLOATS), align=1)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    line = pointer_to(builder, address, ir.IntType(8))
    for_reading, into_second_level, data = I32(0), I32(2), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, into_second_level, data)


def emit_splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, INTS(0))


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def emit_widen_fp16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    if _CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Move sign, exponent and fraction to their float32 places, then correct the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(bits, INTS), INTS(13)), INTS(~(0b111 << 28)))
    value = builder.fmul(builder.bitcast(moved, FLOATS), FLOATS(2.0**112))
    is_finite = builder.fcmp_ordered("<=", _emit_abs(builder, value), _LARGEST_FP16)
    return builder.select(is_finite, value, FLOATS(math.nan))


def _emit_abs(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, value)


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _fold(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    """Combine all lanes, by halves."""
    for bit in reversed(range(LANES.bit_length() - 1)):
        swapped = INTS([lane ^ (1 << bit) for lane in range(LANES)])
        value = combine(builder, value, builder.shuffle_vector(value, value, swapped))
    return builder.extract_element(value, I32(0))


load = primitive(vector, types.int64)(emit_load)
store = primitive(types.void, types.int64, vector)(emit_store)
prefetch = primitive(types.void, types.int64)(emit_prefetch)
splat = primitive(vector, types.float32)(emit_splat)
maximum = primitive(vector, vector, vector)(_larger)
absolute = primitive(vector, vector)(_emit_abs)
fma = primitive(vector, vector, vector, vector)(emit_fma)


def _store_whole(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, bits: int) -> ir.Value:
    """Store the nearest whole numbers, which must fit in `bits`, and return them as floats."""
    shifted, narrow = builder.fadd(value, _ROUNDER), ir.VectorType(ir.IntType(bits), LANES)
    whole = builder.trunc(builder.bitcast(shifted, INTS), narrow)
    builder.store(whole, pointer_to(builder, address, narrow), align=1)
    return builder.fsub(shifted, _ROUNDER)


@primitive(types.void, types.int64, vector)
def store_shorts(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    _store_whole(builder, address, value, 16)


@primitive(vector, types.int64, vector)
def store_bytes(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    return _store_whole(builder, address, value, 8)


@primitive(types.void, types.int64, vector)
def store_bfloats(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    """Round to the nearest bfloat16, or to zero below `LEAST_BFLOAT`. A NaN stays one."""
    bits = builder.bitcast(value, INTS)
    is_odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    nearest = builder.add(bits, builder.add(is_odd, INTS(0x7FFF)))
    nearest = builder.select(builder.fcmp_unordered("uno", value, value), INTS(-1), nearest)
    is_tiny = builder.fcmp_ordered("<", _emit_abs(builder, value), FLOATS(LEAST_BFLOAT))
    halves = builder.lshr(builder.select(is_tiny, INTS(0), nearest), INTS(16))
    builder.store(builder.trunc(halves, SHORTS), pointer_to(builder, address, SHORTS), align=1)


@primitive(types.void, types.int64, vector)
def store_fp16(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    """Round to the nearest finite float16, without needing F16C. A NaN stays one."""
    size = _emit_abs(builder, value)
    size = builder.select(builder.fcmp_ordered(">", size, _LARGEST_FP16), _LARGEST_FP16, size)
    bits = builder.bitcast(size, INTS)
    is_odd = builder.and_(builder.lshr(bits, INTS(13)), INTS(1))
    rebiased = builder.add(bits, builder.add(is_odd, INTS(0xFFF - (112 << 23))))
    # The last bit of 0.5 is worth that of a denormal float16, so adding it rounds one.
    denormal = builder.and_(builder.bitcast(builder.fadd(size, FLOATS(0.5)), INTS), INTS(0x7FF))
    is_denormal = builder.fcmp_ordered("<", size, FLOATS(2.0**-14))
    half = builder.select(is_denormal, denormal, builder.lshr(rebiased, INTS(13)))
    half = builder.select(builder.fcmp_unordered("uno", value, value), INTS(0x7E00), half)
    sign = builder.and_(builder.lshr(builder.bitcast(value, INTS), INTS(16)), INTS(0x8000))
    halves = builder.trunc(builder.or_(half, sign), SHORTS)
    builder.store(halves, pointer_to(builder, address, SHORTS), align=1)


@primitive(types.float32, vector)
def lane_sum(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _fold(builder, value, ir.IRBuilder.fadd)


@primitive(types.float32, vector)
def lane_max(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _fold(builder, value, _larger)


def _emit_exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Compute e^x as 2^n e^r, with |r| <= ln(2)/2. It is 0 below -60, to avoid denormals."""
    x = builder.select(builder.fcmp_ordered(">", x, FLOATS(87.0)), FLOATS(87.0), x)
    shifted = emit_fma(builder, x, FLOATS(1 / math.log(2)), _ROUNDER)
    n = builder.fsub(shifted, _ROUNDER)
    ln2_head = 355 / 512  # so few bits that n times it is exact
    r = emit_fma(builder, n, FLOATS(-ln2_head), x)
    r = emit_fma(builder, n, FLOATS(ln2_head - math.log(2)), r)
    series = FLOATS(1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = emit_fma(builder, series, r, FLOATS(1 / math.factorial(degree)))
    exponent = builder.shl(builder.add(builder.bitcast(shifted, INTS), INTS(127)), INTS(23))
    result = builder.fmul(series, builder.bitcast(exponent, FLOATS))
    return builder.select(builder.fcmp_ordered("<", x, FLOATS(-60.0)), FLOATS(0.0), result)


exp = primitive(vector, vector)(_emit_exp)


@primitive(vector, vector)
def sigmoid(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.fdiv(FLOATS(1.0), builder.fadd(FLOATS(1.0), _emit_exp(builder, builder.fneg(x))))


def _define_operator(operation: Callable[..., Any], instruction: Callable[..., ir.Value]) -> None:
    apply = primitive(vector, vector, vector)(instruction)

    def implementation(a, b):  # type: ignore[no-untyped-def]
        return (lambda a, b: apply(a, b)) if a == b == vector else None

    overload(operation)(implementation)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
