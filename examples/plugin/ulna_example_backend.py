"""A backend that runs reshapes, and a few float32 layers, with NumPy. A real one would call its device here."""

import numpy as np

from ulna.plugin import Backend, Graph, Node, Options, Program, Support

ARITHMETIC = {"ADD": np.add, "SUBTRACT": np.subtract, "MULTIPLY": np.multiply}


def dense(node, x, weights, bias=None):
    sums = x @ weights.T
    return np.clip(sums if bias is None else sums + bias, *node.operator.bounds)


KERNELS = {
    "Binary": lambda node, a, b: ARITHMETIC[node.operator.function.name](a, b),
    "Clamp": lambda node, x: np.clip(x, *node.operator.bounds),
    "Dense": dense,
    "Reshape": lambda node, x: x.reshape(node.outputs[0].shape),
}


class ExampleBackend(Backend):
    interface_version = 1

    def __init__(self, options: Options) -> None:
        super().__init__(options)  # This is the place to open a device, and to raise if there is none.

    def supports(self, node: Node) -> Support:
        operator = node.operator
        if operator.name not in KERNELS:
            return Support(f"there is no kernel for {operator.name}")
        values = [value for value in (*node.inputs, *node.outputs) if value is not None]
        if operator.name != "Reshape" and any(value.dtype != np.float32 for value in values):
            return Support("only float32 has kernels")
        if operator.name == "Binary" and operator.function.name not in ARITHMETIC:
            return Support(f"there is no kernel for {operator.function.name}")
        return Support()

    def compile(self, graph: Graph) -> Program:
        operands = [value for node in graph.nodes for value in node.inputs if value is not None]
        constants = {value: value.data for value in operands if value.data is not None}

        def run(inputs):
            arrays = constants | dict(zip(graph.inputs, inputs, strict=True))
            for node in graph.nodes:
                present = [arrays[value] for value in node.inputs if value is not None]
                arrays[node.outputs[0]] = KERNELS[node.operator.name](node, *present)
            return [arrays[value] for value in graph.outputs]

        return run
