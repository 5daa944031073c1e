"""Cooperative matrices: square tiles that a subgroup holds and multiplies together.

They are loaded from and stored to shared memory of words, at places and strides that count its 16-byte items.
"""

from typing import Literal

from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Index, Type, Value


class Matrices:
    """A shader's matrices of one side. Factors have `dtype`, and sums are f32."""

    def __init__(self, f: Shader, side: int, dtype: str):
        self._f, self._side, f.has_bf16 = f, side, dtype == "bf16"
        self._sums = self._type("COp")

    def _type(self, use: str) -> Type:
        return Type(f'!gpu.mma_matrix<{self._side}x{self._side}x{"f32" if use == "COp" else "f16"}, "{use}">')

    def zeros(self) -> Value:
        return self._f.emit(f"gpu.subgroup_mma_constant_matrix {self._f.scalar(0)} : {self._sums}", self._sums)

    def load(
        self, use: Literal["AOp", "BOp", "COp"], memory: Memory, place: Index, stride: int, by_column: bool = False
    ) -> Value:
        f, kind = self._f, self._type(use)
        source = f"{memory.name}[{f.value(place)}] leadDimension {stride}{' transpose' * by_column}"
        return f.emit(f"gpu.subgroup_mma_load_matrix {source} : {memory} -> {kind}", kind)

    def store(self, sums: Value, memory: Memory, place: Index, stride: int) -> None:
        target = f"{memory.name}[{self._f.value(place)}] leadDimension {stride}"
        self._f.lines.append(f"gpu.subgroup_mma_store_matrix {sums}, {target} : {self._sums}, {memory}")

    def multiply_add(self, a: Value, b: Value, sums: Value) -> Value:
        return self._f.emit(f"gpu.subgroup_mma_compute {a}, {b}, {sums} : {a.type}, {b.type} -> {sums.type}", sums.type)

    def each(self, op: Literal["addf", "mulf"], a: Value, b: Value) -> Value:
        """An op on the elements of two matrices of sums."""
        return self._f.emit(f"gpu.subgroup_mma_elementwise {op} {a}, {b} : ({a.type}, {a.type}) -> {a.type}", a.type)
