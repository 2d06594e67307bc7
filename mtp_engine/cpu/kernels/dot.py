"""Dot products within each 32-bit lane: a CPU's instruction for each, and a portable form.

Operands and integer sums are `INTS`, whatever their lanes hold.
"""

from collections.abc import Callable, Set
from functools import partial
from typing import NamedTuple

from llvmlite import binding, ir

from mtp_engine.cpu.kernels.memory import call
from mtp_engine.cpu.kernels.simd import FLOATS, I32, INTS, LANES, emit_fma, emit_splat


class Dot(NamedTuple):
    name: str
    emit: Callable[..., ir.Value]
    """(builder, x, weights, sums) gives the new sums."""
    needs: Set[str] = frozenset()
    lanes: int = LANES
    offset: bool = False
    """Whether it adds 128 to each weight, so that sums must start at -128 times the sum of `x`."""

    def __call__(self, builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        """Emit it for whole vectors, which may be several registers."""
        parts = []
        for first in range(0, LANES, self.lanes):
            lanes = _indices(range(first, first + self.lanes))
            parts.append(
                self.emit(builder, *(builder.shuffle_vector(v, v, lanes) for v in operands))
            )
        while len(parts) > 1:
            both = _indices(range(2 * parts[0].type.count))
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [builder.shuffle_vector(low, high, both) for low, high in pairs]
        return parts[0]


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


def _indices(lanes: range) -> ir.Value:
    return ir.VectorType(I32, len(lanes))(list(lanes))


def _split(builder: ir.IRBuilder, words: ir.Value, bits: int) -> ir.Value:
    return builder.bitcast(words, ir.VectorType(ir.IntType(bits), words.type.count * 32 // bits))


def _unseen(builder: ir.IRBuilder, value: ir.Value, register: str) -> ir.Value:
    """Pass a value through empty assembly, which LLVM cannot optimize across."""
    return builder.asm(
        ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], False
    )


def high_mask(builder: ir.IRBuilder) -> ir.Value:
    """Hide the constant: LLVM would use a blend, which takes a port from the multiply-adds."""
    return emit_splat(builder, _unseen(builder, I32(-(1 << 16)), "r"))


def widen_bfloats(builder: ir.IRBuilder, pairs: ir.Value, high: ir.Value) -> list[ir.Value]:
    """Return the first and the second bfloat16 of each lane."""
    halves = builder.shl(pairs, INTS(16)), builder.and_(pairs, high)
    return [builder.bitcast(half, FLOATS) for half in halves]


def _portable_bfloats(builder: ir.IRBuilder, x: ir.Value, w: ir.Value, sums: ir.Value) -> ir.Value:
    """Add the second product, then the first, as vdpbf16ps does. Both are exact."""
    xs, ws = (widen_bfloats(builder, pairs, INTS(-(1 << 16))) for pairs in (x, w))
    return emit_fma(builder, xs[0], ws[0], emit_fma(builder, xs[1], ws[1], sums))


def _portable_integers(
    bits: int, builder: ir.IRBuilder, x: ir.Value, w: ir.Value, sums: ir.Value
) -> ir.Value:
    for shift in range(0, 32, bits):
        a, b = (builder.ashr(builder.shl(v, INTS(shift)), INTS(32 - bits)) for v in (x, w))
        sums = builder.add(sums, builder.mul(a, b))
    return sums


def _x86(name: str, builder: ir.IRBuilder, x: ir.Value, w: ir.Value, sums: ir.Value) -> ir.Value:
    """Emit assembly, since on Intel's CPUs LLVM would split some of these in two again."""
    binding.initialize_native_asmparser()
    # VEX cannot encode AVX-512's extra registers.
    registers = "=x,x,x,0" if name.startswith("{vex}") else "=v,v,v,0"
    signature = ir.FunctionType(sums.type, [w.type, x.type, sums.type])
    return builder.asm(signature, f"{name} $2, $1, $0", registers, [w, x, sums], False)


def _x86_unsigned(
    name: str, builder: ir.IRBuilder, x: ir.Value, w: ir.Value, sums: ir.Value
) -> ir.Value:
    return _x86(name, builder, x, builder.xor(w, w.type(0x80808080)), sums)


def _pmaddwd(builder: ir.IRBuilder, x: ir.Value, w: ir.Value, sums: ir.Value) -> ir.Value:
    name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[sums.type.count]
    products = call(builder, name, sums.type, _split(builder, x, 16), _split(builder, w, 16))
    # LLVM would regroup the additions, and so run out of registers.
    return _unseen(builder, builder.add(sums, products), "v")


def _pmaddubsw(builder: ir.IRBuilder, x: ir.Value, w: ir.Value, sums: ir.Value) -> ir.Value:
    """Move each weight's sign to its input. Neither is ever -128, so no pair saturates."""
    x, w = _split(builder, x, 8), _split(builder, w, 8)
    size, signed = (call(builder, "llvm.x86.avx2.psign.b", w.type, v, w) for v in (w, x))
    shorts = ir.VectorType(ir.IntType(16), 16)
    pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, size, signed)
    return _pmaddwd(builder, builder.bitcast(pairs, sums.type), sums.type(0x10001), sums)


def _neon(
    feature: str, name: str, members: ir.Type, builder: ir.IRBuilder, *operands: ir.Value
) -> ir.Value:
    x, w, sums = operands
    # Numba's target may lack the feature, and llvmlite's `add` refuses this attribute.
    set.add(builder.function.attributes, f'"target-features"="{feature}"')
    x, w = builder.bitcast(x, members), builder.bitcast(w, members)
    return call(builder, f"llvm.aarch64.neon.{name}", sums.type, sums, w, x)


_BFDOT = partial(_neon, "+bf16", "bfdot.v4f32.v8bf16", ir.VectorType(_BFloat(), 8))
_SDOT = partial(_neon, "+dotprod", "sdot.v4i32.v16i8", ir.VectorType(ir.IntType(8), 16))

BFLOAT_PAIRS = (
    Dot("vdpbf16ps", partial(_x86, "vdpbf16ps"), {"+avx512bf16", "+avx512vl"}),
    # The one form with other results: it adds the two products first, and rounds to odd.
    Dot("bfdot", _BFDOT, {"+bf16"}, 4),
    Dot("portable", _portable_bfloats),
)
SHORT_PAIRS = (
    Dot("vpdpwssd", partial(_x86, "vpdpwssd"), {"+avx512vnni"}, 16),
    Dot("vpdpwssd", partial(_x86, "{vex} vpdpwssd"), {"+avxvnni"}, 8),
    Dot("vpmaddwd", _pmaddwd, {"+avx512bw"}, 16),
    Dot("vpmaddwd", _pmaddwd, {"+avx2"}, 8),
    Dot("portable", partial(_portable_integers, 16)),
)
BYTE_QUADS = (
    Dot("vpdpbusd", partial(_x86_unsigned, "vpdpbusd"), {"+avx512vnni"}, 16, offset=True),
    Dot("vpdpbusd", partial(_x86_unsigned, "{vex} vpdpbusd"), {"+avxvnni"}, 8, offset=True),
    Dot("vpmaddubsw", _pmaddubsw, {"+avx2"}, 8),
    Dot("sdot", _SDOT, {"+dotprod"}, 4),
    Dot("portable", partial(_portable_integers, 8)),
)


def best_dot(forms: tuple[Dot, ...], features: Set[str]) -> Dot:
    return next(form for form in forms if form.needs <= features and form.lanes <= LANES)
