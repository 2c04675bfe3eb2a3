"""Recipes for AArch64."""

from __future__ import annotations

import numpy as np

from ulna.backends.cpu.ir import Function, Value
from ulna.backends.cpu.recipes.portable import Dot, HardwareHalves
from ulna.graph.types import DType


class ByteDot(Dot):
    """`sdot`: four products of signed bytes in each lane."""

    depth = 4
    input = weight = np.dtype(np.int8)

    def accumulate(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return sums.function.call("llvm.aarch64.neon.sdot.v4i32.v16i8", np.int32, 4, sums, weights, inputs)


class ArmRecipes(HardwareHalves):
    registers = 32

    def dot(self, input: DType, *, depthwise: bool = False) -> Dot:
        if input.itemsize == 1 and not depthwise and "dotprod" in self.target.features:
            return ByteDot()
        return super().dot(input)

    def pause(self, function: Function) -> None:
        function.declarations.add("declare void @llvm.aarch64.hint(i32)")
        function.emit("call void @llvm.aarch64.hint(i32 1)")
