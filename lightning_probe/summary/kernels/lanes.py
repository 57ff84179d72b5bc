"""Raw memory and vectors of sixteen float64 for Numba.

A compiler vectorises a floating-point reduction only if it may reorder the sum and assume that there is no NaN, and
the kernel can allow neither. With explicit vectors it keeps one order of summation on every processor.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model

LANES = 16
FLOAT32, FLOAT64, BFLOAT16, FLOAT16 = range(4)

_I1, _I16, _I32, _I64, _F32, _F64 = *map(ir.IntType, (1, 16, 32, 64)), ir.FloatType(), ir.DoubleType()
_STORED = {FLOAT32: _I32, FLOAT64: _I64, BFLOAT16: _I16, FLOAT16: _I16}
_VECTOR = ir.VectorType(_F64, LANES)


class _Vector(types.Type):
    def __init__(self, element: ir.Type) -> None:
        self.element = element
        super().__init__(f"lanes of {element}")


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(vector.element, LANES))


_lanes, _mask, _int, _real = _Vector(_F64), _Vector(_I1), types.int64, types.float64


def _emits(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make ``emit(builder, *arguments)``, which writes LLVM instructions, callable from Numba."""

    def decorate(emit: Callable[..., Any]) -> Any:
        typed = result(*parameters), lambda _context, builder, _signature, arguments: emit(builder, *arguments)
        typers = (  # Numba reads the number of parameters from the function.
            lambda _, a: typed,
            lambda _, a, b: typed,
            lambda _, a, b, c: typed,
            lambda _, a, b, c, d: typed,
            lambda _, a, b, c, d, e: typed,
        )
        return intrinsic(typers[len(parameters) - 1])

    return decorate


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, signature, name), arguments)


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)([0] * LANES))


def _widen(builder: Any, bits: Any, dtype: int) -> Any:
    """A vector of stored bits as float64."""
    words, singles, doubles = (ir.VectorType(element, bits.type.count) for element in (_I32, _F32, _F64))
    if dtype == FLOAT64:
        return builder.bitcast(bits, doubles)
    if dtype == BFLOAT16:
        bits = builder.shl(builder.zext(bits, words), words(16))
    elif dtype == FLOAT16:  # By hand, because LLVM's conversion ends the process on a processor without F16C.
        bits = builder.zext(bits, words)
        size = builder.and_(bits, words(0x7FFF))
        bias = builder.select(builder.icmp_signed("<", size, words(0x7C00)), words(112 << 23), words(224 << 23))
        normal = builder.add(builder.shl(size, words(13)), bias)
        subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, singles), singles(2.0**-24)), words)
        magnitude = builder.select(builder.icmp_signed("<", size, words(0x400)), subnormal, normal)
        bits = builder.or_(magnitude, builder.shl(builder.xor(bits, size), words(16)))
    return builder.fpext(builder.bitcast(bits, singles), doubles)


def _load(builder: Any, address: Any, dtype: Any, index: Any, lanes: int, mask: Any = None) -> Any:
    """Branches on the dtype at run time, so that one compilation serves all four."""
    done = builder.append_basic_block()
    blocks = {code: builder.append_basic_block() for code in _STORED}
    switch = builder.switch(dtype, blocks[FLOAT32])
    with builder.goto_block(done):
        values = builder.phi(ir.VectorType(_F64, lanes))
    for code, block in blocks.items():
        switch.add_case(_I64(code), block)
        builder.position_at_end(block)
        vector, bits = ir.VectorType(_STORED[code], lanes), _STORED[code].width
        at = builder.bitcast(_element(builder, address, _STORED[code], index), vector.as_pointer())
        if mask is None:
            stored = builder.load(at, align=1)
        else:  # All bits set is NaN in each format.
            stored = _call(builder, f"llvm.masked.load.v{lanes}i{bits}.p0", vector, at, _I32(1), mask, vector(-1))
        values.add_incoming(_widen(builder, stored, code), block)
        builder.branch(done)
    builder.position_at_end(done)
    return values


def _element(builder: Any, address: Any, stored: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index])


def _read(builder: Any, address: Any, dtype: Any, index: Any) -> Any:
    return builder.extract_element(_load(builder, address, dtype, index, 1), _I32(0))


def _write(builder: Any, address: Any, dtype: Any, index: Any, value: Any) -> None:
    """Set one element of an array that is float64 if ``dtype`` is, and float32 otherwise."""
    with builder.if_else(builder.icmp_signed("==", dtype, _I64(FLOAT64))) as (double, single):
        with double:
            builder.store(value, _element(builder, address, _F64, index))
        with single:
            builder.store(builder.fptrunc(value, _F32), _element(builder, address, _F32, index))


def _lesser(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _greater(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _across(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @_emits(_real, _lanes)
    def reduce(builder: Any, values: Any) -> Any:
        while (half := values.type.count // 2) > 0:
            halves = (ir.VectorType(_I32, half)(list(range(start, start + half))) for start in (0, half))
            values = combine(builder, *(builder.shuffle_vector(values, values, lanes) for lanes in halves))
        return builder.extract_element(values, _I32(0))

    return reduce


def _masked(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @_emits(_lanes, _mask, _lanes, _lanes)
    def update(builder: Any, mask: Any, values: Any, so_far: Any) -> Any:
        return builder.select(mask, combine(builder, values, so_far), so_far)

    return update


def _in_place(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @_emits(types.void, _int, _real)
    def update(builder: Any, address: Any, value: Any) -> None:
        at = builder.inttoptr(address, _F64.as_pointer())
        builder.store(combine(builder, value, builder.load(at)), at)

    return update


def _pointer(element: Any, stored: Any) -> Any:
    return _emits(types.CPointer(element), _int)(
        lambda builder, address: builder.inttoptr(address, stored.as_pointer())
    )


splat = _emits(_lanes, _real)(_splat)
read = _emits(_real, _int, _int, _int)(_read)
write = _emits(types.void, _int, _int, _int, _real)(_write)
add = _emits(_lanes, _lanes, _lanes)(ir.IRBuilder.fadd)
multiply = _emits(_lanes, _lanes, _lanes)(ir.IRBuilder.fmul)
lesser, greater = map(_masked, (_lesser, _greater))
lower, lift = map(_in_place, (_lesser, _greater))
where = _emits(_lanes, _mask, _lanes, _lanes)(ir.IRBuilder.select)
total, least, greatest = map(_across, (ir.IRBuilder.fadd, _lesser, _greater))
uint32s, int64s, float64s = _pointer(types.uint32, _I32), _pointer(_int, _I64), _pointer(_real, _F64)


@_emits(_lanes, _lanes, _lanes, _lanes)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f64", _VECTOR, a, b, c)


@_emits(_mask, _lanes)
def is_finite(builder: Any, values: Any) -> Any:
    return builder.fcmp_ordered("<", _call(builder, f"llvm.fabs.v{LANES}f64", _VECTOR, values), _VECTOR(math.inf))


@_emits(_mask, _lanes)
def is_zero(builder: Any, values: Any) -> Any:
    return builder.fcmp_ordered("==", values, _VECTOR(0.0))


@_emits(types.void, _int, _int, _int, _int, _int)
def copy(builder: Any, source: Any, dtype: Any, index: Any, target: Any, slot: Any) -> None:
    """Copy one element into an array such as ``write`` takes."""
    with builder.if_else(builder.icmp_signed("==", dtype, _I64(FLOAT32)), likely=True) as (same, other):
        with same:
            builder.store(builder.load(_element(builder, source, _F32, index)), _element(builder, target, _F32, slot))
        with other:
            _write(builder, target, dtype, slot, _read(builder, source, dtype, index))


@_emits(_real, _real)
def power_of_two(builder: Any, value: Any) -> Any:
    """The largest normal power of two that is at most ``value``, or else the smallest."""
    exponent = builder.and_(builder.bitcast(value, _I64), _I64(0x7FF << 52))
    return _greater(builder, builder.bitcast(exponent, _F64), _F64(2.0**-1022))


@_emits(_lanes, _int, _int, _int)
def load(builder: Any, address: Any, dtype: Any, index: Any) -> Any:
    """A vector of elements from ``index`` on."""
    return _load(builder, address, dtype, index, LANES)


@_emits(_lanes, _int, _int, _int, _int)
def load_first(builder: Any, address: Any, dtype: Any, index: Any, count: Any) -> Any:
    """``count`` elements from ``index`` on, then NaN. It touches no memory beyond them."""
    mask = builder.icmp_signed("<", ir.VectorType(_I64, LANES)(list(range(LANES))), _splat(builder, count))
    return _load(builder, address, dtype, index, LANES, mask)


@_emits(types.void, _int, _int, _lanes)
def store(builder: Any, address: Any, index: Any, values: Any) -> None:
    """Write a vector into an array of float64."""
    builder.store(values, builder.bitcast(_element(builder, address, _F64, index), _VECTOR.as_pointer()), 1)


@_emits(types.void, _int)
def prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line ahead of its use. Any address is safe."""
    _call(
        builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(address, _I64.as_pointer()), *map(_I32, (0, 3, 1))
    )


@_emits(_int, _int)
def ask(builder: Any, function: Any) -> Any:
    """Call the C function ``int function(void)``."""
    return builder.sext(builder.call(builder.inttoptr(function, ir.FunctionType(_I32, []).as_pointer()), []), _I64)


@_emits(types.void, _int, _int, _int, _int)
def call(builder: Any, function: Any, first: Any, second: Any, count: Any) -> None:
    """Call the C function ``void function(void *, void *, unsigned, unsigned)``, or one with fewer parameters."""
    pointer = builder.inttoptr(function, ir.FunctionType(ir.VoidType(), [_I64, _I64, _I32, _I32]).as_pointer())
    builder.call(pointer, [first, second, builder.trunc(count, _I32), _I32(0)])
