"""Each CPU's dot products against their portable forms, as whole tiles. Arm's run under QEMU."""

import ctypes
import platform
import shutil
import subprocess

import numpy as np
import pytest
from llvmlite import binding, ir
from ml_dtypes import bfloat16

from mtp_engine.cpu.kernels import tile
from mtp_engine.cpu.kernels.dot import best_dot
from mtp_engine.cpu.kernels.simd import FEATURES, LANES, LEAST_BFLOAT
from mtp_engine.cpu.kernels.tile import BF16_PAIRS, DOTS, GROUP, INT8, PANEL, W8A8
from mtp_engine.cpu.runner import faster_modes

ROWS, GROUPS = 2, 3
SIZE = 1 << 15
X, WEIGHTS, BIAS, OUT = range(0, 4 * SIZE, SIZE)
"""Where the operands lie in one buffer."""
ARM_TOOLS = ("qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld")
ARM_START = f"""
.lcomm buffer, {4 * SIZE}
.macro transfer call, file
    mov x0, \\file; ldr x1, =buffer; ldr x2, ={4 * SIZE}; mov x8, \\call; svc 0
.endm
.global _start
_start:
    transfer 63, 0
    ldr x0, =buffer; bl multiply
    transfer 64, 1
    mov x0, 0; mov x8, 93; svc 0
"""
"""Reads the buffer from stdin, multiplies, and writes it to stdout."""
FORMS = [
    pytest.param(storage, form, id=f"{form.name}-{form.lanes}")
    for storage, forms in DOTS.items()
    for form in forms[:-1]
    if form.lanes <= LANES
]


def operands(storage, spread):
    """Return the buffer, with the largest integers in it, or floats from 2^-spread upwards."""
    random = np.random.default_rng(0)
    shapes = (GROUPS, ROWS, GROUP), (GROUPS * GROUP * PANEL,)
    if storage == BF16_PAIRS:
        x, weights = (
            (random.choice([-1, 1], shape) * 2 ** random.uniform(-spread, 2, shape)).astype(
                bfloat16
            )
            for shape in shapes
        )
    else:
        kind = np.int8 if storage == W8A8 else np.int16
        most = np.iinfo(kind).max
        x = random.integers(-2 * most, 2 * most, shapes[0]).clip(-most, most).astype(kind)
        weights = random.integers(-254, 254, shapes[1]).clip(-127, 127).astype(np.int8)
    half = np.full((GROUPS, ROWS, 1), 0.5, np.float32)
    if storage == W8A8:
        starts = -128 * x.sum(axis=2, keepdims=True, dtype=np.int32)
        x = np.concatenate([part.view(np.uint8) for part in (x, half, starts)], axis=2)
    scales = np.ones((1 + GROUPS, PANEL), np.float32)
    scales[0] = 0
    parts = x.tobytes() + half.tobytes() * GROUP, weights.tobytes(), scales.tobytes(), b""
    return b"".join(part.ljust(SIZE, b"\0") for part in parts)


def compiled(storage, form, triple, features):
    """Return a module with `multiply(buffer)`, and a machine to compile it for."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module, whole = ir.Module(), ir.IntType(64)
    module.triple = triple
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [whole]), "multiply")
    builder = ir.IRBuilder(function.append_basic_block())
    step = PANEL * (2 if storage == INT8 else 4)
    values = dict.fromkeys(tile.Operands._fields, 0) | {
        "depth": GROUPS * tile.GROUP_STEPS[storage],
        "x_stride": ROWS * tile.GROUP_BYTES[storage],
        "plane_stride": GROUPS * tile.GROUP_STEPS[storage] // tile.PLANES * step,
        "out_stride": tile.PANEL_BYTES,
    }
    op = {name: whole(value) for name, value in values.items()}
    for name, start in {"x": X, "panel": WEIGHTS, "bias": BIAS, "out": OUT}.items():
        op[name] = builder.add(function.args[0], whole(start))
    tile._Tile(builder, storage, form, tile.Operands(**op), ROWS).emit()
    builder.ret_void()
    machine = binding.Target.from_triple(triple).create_target_machine(features=",".join(features))
    return binding.parse_assembly(str(module)), machine


def on_this_cpu(storage, form, buffer):
    module, machine = compiled(storage, form, binding.get_process_triple(), sorted(FEATURES))
    engine, memory = binding.create_mcjit_compiler(module, machine), bytearray(buffer)
    engine.finalize_object()
    multiply = ctypes.CFUNCTYPE(None, ctypes.c_int64)(engine.get_function_address("multiply"))
    multiply(np.frombuffer(memory).ctypes.data)
    return np.frombuffer(memory, np.float32, ROWS * PANEL, OUT)


def on_arm(storage, form, buffer, folder):
    module, machine = compiled(storage, form, "aarch64-unknown-linux-gnu", [])
    assert f"\t{form.name}\t" in machine.emit_assembly(module.clone())
    (folder / "tile.o").write_bytes(machine.emit_object(module))
    (folder / "start.s").write_text(ARM_START)
    (folder / "buffer").write_bytes(buffer)
    qemu, assembler, linker = ARM_TOOLS
    subprocess.run([assembler, "start.s", "-o", "start.o"], cwd=folder, check=True)
    subprocess.run([linker, "start.o", "tile.o", "-o", "tile"], cwd=folder, check=True)
    with (folder / "buffer").open("rb") as source:
        memory = subprocess.check_output([qemu, "-cpu", "max", folder / "tile"], stdin=source)
    return np.frombuffer(memory, np.float32, ROWS * PANEL, OUT)


def as_bfdot(buffer):
    """Add each pair of products, then that to the sum, rounding both to odd."""

    def to_odd(exact):
        bits = exact.view(np.uint64)
        kept = bits >> 29 << 29
        return (kept | (kept != bits).astype(np.uint64) << 29).view(np.float64)

    x = np.frombuffer(buffer, bfloat16, GROUPS * ROWS * GROUP, X).astype(np.float64)
    x = x.reshape(GROUPS, ROWS, -1, 2).swapaxes(1, 2).reshape(-1, ROWS, 1, 2)
    weights = np.frombuffer(buffer, bfloat16, GROUPS * GROUP * PANEL, WEIGHTS).astype(np.float64)
    weights = weights.reshape(tile.PLANES, -1, PANEL, 2).swapaxes(0, 1)
    sums = np.zeros((ROWS, PANEL))
    for inputs, pairs in zip(x, weights.reshape(-1, PANEL, 2), strict=True):
        sums = to_odd(sums + to_odd((inputs * pairs).sum(axis=2)))
    return sums.ravel()


@pytest.mark.parametrize(("storage", "form"), FORMS)
def test_an_instruction_gives_the_results_of_its_portable_form(storage, form, tmp_path):
    is_bfdot = form.name == "bfdot"
    buffer = operands(storage, 6 if is_bfdot else -np.log2(LEAST_BFLOAT))
    if form.needs <= FEATURES:
        found = on_this_cpu(storage, form, buffer)
    elif form.name in ("sdot", "bfdot") and all(map(shutil.which, ARM_TOOLS)):
        found = on_arm(storage, form, buffer, tmp_path)
    else:
        pytest.skip(f"it needs a CPU with {form.name}; for Arm's, {', '.join(ARM_TOOLS)} will do")
    expected = as_bfdot(buffer) if is_bfdot else on_this_cpu(storage, DOTS[storage][-1], buffer)
    assert len(set(expected)) == ROWS * PANEL
    np.testing.assert_array_equal(found, expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86-64's assembler")
@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("+avx2", "- vpmaddwd vpmaddubsw"),
        ("+avx2,+avxvnni", "- vpdpwssd vpdpbusd"),
        (
            "+avx2,+avxvnni,+avx512vl,+avx512bw,+avx512vnni,+avx512bf16",
            "vdpbf16ps vpdpwssd vpdpbusd",
        ),
    ],
)
def test_a_cpu_gets_its_best_instructions(features, expected):
    features = features.split(",")
    for storage, name in zip((BF16_PAIRS, INT8, W8A8), expected.split(), strict=True):
        if name != "-":
            form = best_dot(DOTS[storage], set(features))
            module, machine = compiled(storage, form, binding.get_process_triple(), features)
            assert f"\t{name}\t" in machine.emit_assembly(module)


@pytest.mark.parametrize(
    ("features", "advice"),
    [
        ("+avx2", "--quantization int8 speeds up decoding"),
        ("+dotprod", "--quantization w8a8 suits"),
        ("+avxvnni,+avx512vl,+avx512bf16", "--dtype bfloat16 or --quantization w8a8 suits"),
    ],
)
def test_the_advice_suits_the_cpu(features, advice):
    assert faster_modes(set(features.split(","))).startswith(advice)
