"""A numba type for SIMD vectors, with arithmetic operators and elementary functions.

LLVM does not auto-vectorise a recurrence across independent problems, or a sum over scattered
rows, so those kernels use explicit vectors. Everything here is callable only from compiled code.

    Precision   Functions
    both        + - * /, maximum, minimum, is_greater, sqrt, as_vectors
    float32     exp, log1p, broadcast_scalar, allocate_scratch
    float64     make_zero_vector, load, store, sum_lanes

A scalar operand is broadcast to all lanes. If no operand is a vector, the result is float32.

Each `_define_*` function follows numba's protocol for intrinsics: it receives the types of the
arguments, and returns a signature and a function that generates the LLVM instructions. A
function decorated with `_make_*_intrinsic` emits its instructions to `builder`, an argument that
kernels do not pass.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_jitable, register_model

# The number of lanes. LLVM splits a vector that is wider than the CPU's registers.
FLOAT32_WIDTH = 32
FLOAT64_WIDTH = 8
# `exp` clips its argument to this magnitude, well inside the range of float32.
MAX_EXP_MAGNITUDE = 60

_LLVM_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), FLOAT32_WIDTH)
_LLVM_INT32_VECTOR = ir.VectorType(ir.IntType(32), FLOAT32_WIDTH)
_FLOAT32_MANTISSA_BITS = 23
# The bit pattern of float32 sqrt(1/2).
_SQRT_HALF_BITS = 0x3F3504F3
# Taylor coefficients of exp(r), and of 2 atanh(t) / t in powers of t^2, highest degree first.
_EXP_COEFFICIENTS = tuple(1 / math.factorial(degree) for degree in range(6, -1, -1))
_LOG_COEFFICIENTS = tuple(2 / degree for degree in range(7, 0, -2))
_LOG_2 = math.log(2)

type Vector = Any
"""A value of type `SimdVector`, which has no Python class."""
type _Values = Sequence[ir.Value]
type _CodeGenerator = Callable[[Any, ir.IRBuilder, Signature, _Values], ir.Value | None]
type _Definition = tuple[Signature, _CodeGenerator]


class SimdVector(types.Type):
    def __init__(self, element_type: types.Float, llvm_type: ir.VectorType) -> None:
        super().__init__(f"{llvm_type.count} lanes of {element_type}")
        self.element_type = element_type
        self.llvm_type = llvm_type


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _make_float64_vector_type(width: int) -> SimdVector:
    return SimdVector(types.float64, ir.VectorType(ir.DoubleType(), width))


FLOAT32_VECTOR = SimdVector(types.float32, _LLVM_FLOAT32_VECTOR)
FLOAT64_VECTOR = _make_float64_vector_type(FLOAT64_WIDTH)
_VECTOR_TYPES = {types.float32: FLOAT32_VECTOR, types.float64: FLOAT64_VECTOR}


def _define_as_vectors(_: Any, array: types.Array) -> _Definition | None:
    """View a C-contiguous array of shape `(..., width)` as an array of vectors of shape `(...)`."""
    vector_type = _VECTOR_TYPES.get(array.dtype)
    if vector_type is None or array.layout != "C":
        return None
    view_type = types.Array(vector_type, array.ndim - 1, "C", aligned=False)
    item_bytes = vector_type.llvm_type.count * vector_type.element_type.bitwidth // 8

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Signature, arguments: _Values
    ) -> ir.Value:
        source = context.make_array(array)(context, builder, *arguments)
        view = context.make_array(view_type)(context, builder)
        context.populate_array(
            view,
            data=builder.bitcast(source.data, view.data.type),
            shape=cgutils.unpack_tuple(builder, source.shape)[:-1],
            strides=cgutils.unpack_tuple(builder, source.strides)[:-1],
            itemsize=item_bytes,
            meminfo=source.meminfo,
        )
        if context.enable_nrt:
            context.nrt.incref(builder, view_type, view._getvalue())
        return view._getvalue()

    return view_type(array), generate_code


def _define_make_zero_vector(_: Any, width: types.IntegerLiteral) -> _Definition:
    """Return a float64 vector of zeros. `width` may be any compile-time constant."""
    vector_type = _make_float64_vector_type(width.literal_value)
    return vector_type(width), lambda *_: vector_type.llvm_type(None)


def _emit_vector_pointer(
    context: Any, builder: ir.IRBuilder, signature: Signature, arguments: _Values
) -> ir.Value:
    """Point to the vector that starts at `matrix[row, column]`, for `load` and `store`."""
    matrix_type, _, _, vector_type = signature.args
    matrix, row, column, _ = arguments
    array = context.make_array(matrix_type)(context, builder, matrix)
    pointer = cgutils.get_item_pointer(context, builder, matrix_type, array, (row, column))
    stored_type = ir.VectorType(pointer.type.pointee, vector_type.llvm_type.count)
    return builder.bitcast(pointer, stored_type.as_pointer())


def _define_load(
    _: Any, matrix: types.Array, row: types.Integer, column: types.Integer, like: SimdVector
) -> _Definition:
    """Load a vector as wide as `like` from `matrix[row, column:]`. Booleans become 0 and 1."""

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Signature, arguments: _Values
    ) -> ir.Value:
        vector = builder.load(_emit_vector_pointer(context, builder, signature, arguments), align=1)
        if matrix.dtype == types.boolean:
            return builder.uitofp(vector, like.llvm_type)
        return vector

    return like(matrix, types.intp, types.intp, like), generate_code


def _define_store(
    _: Any, matrix: types.Array, row: types.Integer, column: types.Integer, value: SimdVector
) -> _Definition:
    """Store the vector `value` at `matrix[row, column:]`."""

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Signature, arguments: _Values
    ) -> None:
        *_, vector = arguments
        builder.store(vector, _emit_vector_pointer(context, builder, signature, arguments), align=1)

    return types.none(matrix, types.intp, types.intp, value), generate_code


def _define_sum_lanes(_: Any, value: SimdVector) -> _Definition:
    """Return the sum of the lanes of a float64 vector, added in any order."""

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Signature, arguments: _Values
    ) -> ir.Value:
        double = ir.DoubleType()
        function_type = ir.FunctionType(double, [double, FLOAT64_VECTOR.llvm_type])
        name = f"llvm.vector.reduce.fadd.v{FLOAT64_WIDTH}f64"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [double(-0.0), *arguments], fastmath=("reassoc",))

    return types.float64(FLOAT64_VECTOR), generate_code


as_vectors: Any = intrinsic(_define_as_vectors)
make_zero_vector: Any = intrinsic(prefer_literal=True)(_define_make_zero_vector)
load: Any = intrinsic(_define_load)
store: Any = intrinsic(_define_store)
sum_lanes: Any = intrinsic(_define_sum_lanes)


def _emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, llvm_type: ir.VectorType) -> ir.Value:
    in_first_lane = builder.insert_element(llvm_type(None), scalar, ir.IntType(32)(0))
    zero_indices = ir.VectorType(ir.IntType(32), llvm_type.count)(None)
    return builder.shuffle_vector(in_first_lane, in_first_lane, zero_indices)


def _define_lanewise(emit: Callable[..., ir.Value], *operand_types: types.Type) -> _Definition:
    """Define the operation `emit(builder, *vectors)`, broadcasting any scalar operand."""
    vector_types = [operand for operand in operand_types if isinstance(operand, SimdVector)]
    result_type = vector_types[0] if vector_types else FLOAT32_VECTOR

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Signature, arguments: _Values
    ) -> ir.Value:
        vectors = []
        for operand, operand_type in zip(arguments, signature.args, strict=True):
            if operand_type == result_type:
                vectors.append(operand)
            else:
                scalar = context.cast(builder, operand, operand_type, result_type.element_type)
                vectors.append(_emit_broadcast(builder, scalar, result_type.llvm_type))
        return emit(builder, *vectors)

    return result_type(*operand_types), generate_code


def _make_unary_intrinsic(emit: Callable[..., ir.Value]) -> Any:
    def define_operation(_: Any, value: types.Type) -> _Definition:
        return _define_lanewise(emit, value)

    return intrinsic(define_operation)


def _make_binary_intrinsic(emit: Callable[..., ir.Value]) -> Any:
    def define_operation(_: Any, left: types.Type, right: types.Type) -> _Definition:
        return _define_lanewise(emit, left, right)

    return intrinsic(define_operation)


def _overload_operators(instruction: str, *operators: Callable[[Any, Any], Any]) -> None:
    """Implement Python's `operators` on vectors by one LLVM instruction."""

    def emit_instruction(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        # "contract" allows fused multiply-add.
        return getattr(builder, instruction)(left, right, flags=("contract",))

    apply_instruction = _make_binary_intrinsic(emit_instruction)

    def select_implementation(left: types.Type, right: types.Type) -> Callable[..., Vector] | None:
        if isinstance(left, SimdVector) or isinstance(right, SimdVector):
            return lambda left, right: apply_instruction(left, right)
        return None

    for function in operators:
        overload(function, strict=False)(select_implementation)


_overload_operators("fadd", operator.add, operator.iadd)
_overload_operators("fsub", operator.sub, operator.isub)
_overload_operators("fmul", operator.mul, operator.imul)
_overload_operators("fdiv", operator.truediv, operator.itruediv)


def _emit_llvm_call(builder: ir.IRBuilder, name: str, value: ir.Value) -> ir.Value:
    """Call the unary LLVM intrinsic `llvm.<name>` on a vector."""
    function_type = ir.FunctionType(value.type, [value.type])
    full_name = f"llvm.{name}.v{value.type.count}{value.type.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, function_type, full_name)
    return builder.call(function, [value])


def _make_int32_constant(number: int) -> ir.Constant:
    return _LLVM_INT32_VECTOR([number] * FLOAT32_WIDTH)


@_make_unary_intrinsic
def broadcast_scalar(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return a float32 vector with the scalar `value` in every lane."""
    return value


@_make_unary_intrinsic
def sqrt(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _emit_llvm_call(builder, "sqrt", value)


@_make_unary_intrinsic
def _round_down(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _emit_llvm_call(builder, "floor", value)


@_make_binary_intrinsic
def maximum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Return the larger operand in each lane, or `right` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@_make_binary_intrinsic
def minimum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Return the smaller operand in each lane, or `right` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@_make_binary_intrinsic
def is_greater(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Return 1.0 in the lanes where `left > right`, and 0.0 elsewhere."""
    return builder.uitofp(builder.fcmp_ordered(">", left, right), left.type)


@_make_binary_intrinsic
def _scale_by_power_of_two(builder: ir.IRBuilder, value: ir.Value, exponent: ir.Value) -> ir.Value:
    """Return ldexp(value, exponent), by adding to the exponent bits of a float32."""
    integer_exponent = builder.fptosi(exponent, _LLVM_INT32_VECTOR)
    increment = builder.shl(integer_exponent, _make_int32_constant(_FLOAT32_MANTISSA_BITS))
    bits = builder.add(builder.bitcast(value, _LLVM_INT32_VECTOR), increment)
    return builder.bitcast(bits, _LLVM_FLOAT32_VECTOR)


@_make_unary_intrinsic
def _round_log2(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return the integer k that puts a positive `value` / 2^k in [sqrt(1/2), sqrt(2))."""
    bits = builder.bitcast(value, _LLVM_INT32_VECTOR)
    offset_bits = builder.sub(bits, _make_int32_constant(_SQRT_HALF_BITS))
    exponent = builder.ashr(offset_bits, _make_int32_constant(_FLOAT32_MANTISSA_BITS))
    return builder.sitofp(exponent, _LLVM_FLOAT32_VECTOR)


@register_jitable(forceinline=True)
def exp(value: Vector) -> Vector:
    """Range reduction to exp(k log 2 + r) = 2^k exp(r), then a Taylor series in r."""
    clipped = maximum(minimum(value, MAX_EXP_MAGNITUDE), -MAX_EXP_MAGNITUDE)
    exponent = _round_down(clipped * (1 / _LOG_2) + 0.5)
    remainder = clipped - exponent * _LOG_2
    polynomial = broadcast_scalar(0)
    for coefficient in _EXP_COEFFICIENTS:
        polynomial = polynomial * remainder + coefficient
    return _scale_by_power_of_two(polynomial, exponent)


@register_jitable(forceinline=True)
def log1p(value: Vector) -> Vector:
    """Range reduction to 1 + value = 2^k m, then log(m) = 2 atanh(t) at t = (m - 1) / (m + 1)."""
    exponent = _round_log2(1 + value)
    scale = _scale_by_power_of_two(1, exponent)
    # Adding `value` last keeps its digits when it is much smaller than 1.
    t = (value + (1 - scale)) / (value + (1 + scale))
    polynomial = broadcast_scalar(0)
    for coefficient in _LOG_COEFFICIENTS:
        polynomial = polynomial * (t * t) + coefficient
    return exponent * _LOG_2 + polynomial * t


@register_jitable
def allocate_scratch(shape: tuple[int, ...]) -> Any:
    """Allocate a zeroed array of float32 vectors."""
    return as_vectors(np.zeros((*shape, FLOAT32_WIDTH), np.float32))
