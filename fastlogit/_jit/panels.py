"""A panel: a range of a row of float64 values, held in a few vector registers.

The last vector ends where the range does, so it may overlap the previous one; both then hold the
same values there. One panel type thus serves several range lengths.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from fastlogit._jit.intrinsics import INT64, emit_broadcast


class _PanelType(types.Type):
    def __init__(self, lane_count: int, vector_count: int) -> None:
        super().__init__(f"fastlogit.panel{lane_count}x{vector_count}")
        self.lane_count = lane_count
        self.vector_count = vector_count


def _get_llvm_type(panel_type: _PanelType) -> Any:
    vector = ir.VectorType(ir.DoubleType(), panel_type.lane_count)
    return ir.ArrayType(vector, panel_type.vector_count)


register_model(_PanelType)(
    lambda manager, panel: models.PrimitiveModel(manager, panel, _get_llvm_type(panel))
)


def _emit_addresses(
    builder: Any, panel_type: _PanelType, pointer: Any, index: Any, length: Any
) -> list:
    """Return the address of each vector of pointer[index : index + length]."""
    base = builder.gep(pointer, [index])
    lane_count = panel_type.lane_count
    offsets = [INT64(lane_count * vector) for vector in range(panel_type.vector_count - 1)]
    offsets.append(builder.sub(length, INT64(lane_count)))
    vector_pointer = _get_llvm_type(panel_type).element.as_pointer()
    return [builder.bitcast(builder.gep(base, [offset]), vector_pointer) for offset in offsets]


@intrinsic(prefer_literal=True)
def create_panel(typing_context: Any, lane_count: Any, vector_count: Any) -> Any:
    """Return a panel of zeros. Both arguments must be constants."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    panel_type = _PanelType(lane_count.literal_value, vector_count.literal_value)
    return panel_type(lane_count, vector_count), lambda *_: _get_llvm_type(panel_type)(None)


@intrinsic
def get_panel_capacity(typing_context: Any, panel: Any) -> Any:
    return types.int64(panel), lambda *_: INT64(panel.lane_count * panel.vector_count)


@intrinsic
def load_panel(typing_context: Any, reference: Any, pointer: Any, index: Any, length: Any) -> Any:
    """Return pointer[index : index + length], as a panel of the type of `reference`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        addresses = _emit_addresses(builder, reference, *args[1:])
        vectors = [builder.load(address, align=8) for address in addresses]
        return cgutils.pack_array(builder, vectors)

    return reference(reference, pointer, types.int64, types.int64), emit


@intrinsic
def store_panel(typing_context: Any, panel: Any, pointer: Any, index: Any, length: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        for vector, address in enumerate(_emit_addresses(builder, panel, *args[1:])):
            builder.store(builder.extract_value(args[0], vector), address, align=8)

    return types.void(panel, pointer, types.int64, types.int64), emit


@intrinsic
def axpy_panel(typing_context: Any, total: Any, factor: Any, term: Any) -> Any:
    """Return total + factor * term, for two panels and a scalar."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        factors = emit_broadcast(builder, args[1], total.lane_count)
        totals = cgutils.unpack_tuple(builder, args[0], total.vector_count)
        terms = cgutils.unpack_tuple(builder, args[2], total.vector_count)
        sums = [
            builder.fadd(total_vector, builder.fmul(factors, term_vector))
            for total_vector, term_vector in zip(totals, terms, strict=True)
        ]
        return cgutils.pack_array(builder, sums)

    return total(total, types.float64, total), emit
