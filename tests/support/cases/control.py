from flatbuffers import flexbuffers

from support.cases import Case
from support.tflite_files import Layer, Subgraph, Tensor, constant, options


def vector(size=3):
    return Tensor("float32", (size,))


def handle(name="total"):
    """A handle to a variable, and the layer that makes it."""
    resource = Tensor("resource")
    return resource, Layer("VAR_HANDLE", [], [resource], options("VarHandle", container="", sharedName=name))


def single(operator, operand, settings=None):
    """A subgraph that combines its input with a constant, or else with itself."""
    x = vector()
    return Subgraph([Layer(operator, [x, operand or x], [vector()], settings)])


def branches(name, otherwise):
    choice = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    layer = Layer("IF", [Tensor("bool", (1,)), vector()], [chosen := vector()], choice)
    main = Subgraph([layer, Layer("MUL", [chosen, chosen], [vector()])])
    for condition in (True, False):
        subgraphs = [main, single("ADD", constant([1, 2, 3], "float32")), otherwise]
        yield Case(f"if_{name}_{condition}", subgraphs, [[condition], [0.5, -1, 2]])


def composite():
    """One decomposition, called twice."""
    call = options("StableHLOComposite", name="test.shift", decompositionSubgraphIndex=1)
    call.compositeAttributes = list(flexbuffers.Dumps({}))
    first = Layer("STABLEHLO_COMPOSITE", [vector()], [vector()], call)
    main = Subgraph([first, Layer("STABLEHLO_COMPOSITE", first.outputs, [vector()], call)])
    return Case("composite", [main, single("ADD", constant([1, 2, 3], "float32"))])


def counting_loop(carried, body_layers, body_input, body_output):
    """Runs the body for each index below an input's count. Gives the layer, its condition and its body."""
    index, count, step = Tensor("int32"), Tensor("int32"), Tensor("int32")
    outputs = [Tensor("int32"), Tensor("int32"), Tensor(carried.dtype, carried.shape)]
    loop = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    layer = Layer("WHILE", [constant(0, "int32"), Tensor("int32"), carried], outputs, loop)
    test = Subgraph([Layer("LESS", [index, count], [Tensor("bool")])], [index, count, body_input])
    layers = [*body_layers(index), Layer("ADD", [index, constant(1, "int32")], [step])]
    return layer, test, Subgraph(layers, [index, count, body_input], [step, count, body_output])


def loops():
    x, y, part, start = vector(), vector(), Tensor("float32"), Tensor("int32", (1,))
    table = constant([0.5, 1, 2, -1, 3, 4, 0.25], "float32")
    bodies = {
        "squaring": lambda index: [Layer("MUL", [x, x], [y])],
        "growing": lambda index: [Layer("CONCATENATION", [x, x], [y], options("Concatenation"))],
        "sliding": lambda index: [
            Layer("RESHAPE", [index, constant([1], "int32")], [start]),
            Layer("SLICE", [table, start, constant([3], "int32")], [part]),
            Layer("ADD", [x, part], [y]),
        ],
        "appending_prefixes": lambda index: [
            Layer("RESHAPE", [index, constant([1], "int32")], [start]),
            Layer("SLICE", [table, constant([0], "int32"), start], [part]),
            Layer("CONCATENATION", [x, part], [y], options("Concatenation")),
        ],
    }
    for name, body in bodies.items():
        layer, *callees = counting_loop(vector(), body, x, y)
        main = Subgraph([layer, Layer("ADD", [layer.outputs[2], constant(1, "float32")], [vector()])])
        for count in (0, 3):
            yield Case(f"while_{name}_{count}", [main, *callees], [count, [0.5, -1, 1.5]])


def replacing_rows(distance=1):
    """A loop that writes row i of a matrix in the way converters do: from the rows before it and after it."""
    x, y, head, tail = (Tensor("float32", shape) for shape in [(4, 2), (4, 2), (), ()])
    following, count, start = Tensor("int32"), Tensor("int32", (1,)), Tensor("int32", (1,))
    size, begin, joined = Tensor("int32", (2,)), Tensor("int32", (2,)), options("Concatenation")

    def body(index):
        return [
            Layer("ADD", [index, constant(distance, "int32")], [following]),
            Layer("RESHAPE", [index, constant([1], "int32")], [count]),
            Layer("RESHAPE", [following, constant([1], "int32")], [start]),
            Layer("CONCATENATION", [count, constant([-1], "int32")], [size], joined),
            Layer("CONCATENATION", [start, constant([0], "int32")], [begin], joined),
            Layer("SLICE", [x, constant([0, 0], "int32"), size], [head]),
            Layer("SLICE", [x, begin, constant([-1, -1], "int32")], [tail]),
            Layer("CONCATENATION", [head, constant([[7, 8]], "float32"), tail], [y], joined),
        ]

    layer, *callees = counting_loop(Tensor("float32", (4, 2)), body, x, y)
    return [Subgraph([layer]), *callees]


def initializer():
    resource, making = handle()
    return Subgraph([making, Layer("ASSIGN_VARIABLE", [resource, constant([1, 2, 3], "float32")], [])], [], [])


def accumulate(resource, addend):
    old, new = vector(), vector()
    return [
        Layer("READ_VARIABLE", [resource], [old]),
        Layer("ADD", [old, addend], [new]),
        Layer("ASSIGN_VARIABLE", [resource, new], []),
    ]


def running_total():
    """Adds its input to a variable that starts as [1, 2, 3], and gives the sum."""
    resource, making = handle()
    once = Layer("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    layers = [once, making, *accumulate(resource, vector()), Layer("READ_VARIABLE", [resource], [vector()])]
    return [Subgraph(layers), initializer()]


def variables():
    yield Case("variable", running_total())
    once = Layer("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=3))
    (resource, making), (inner, inner_making), x = handle(), handle(), vector()
    reading = Layer("READ_VARIABLE", [resource], [vector()])

    layer, *callees = counting_loop(vector(), lambda index: [inner_making, *accumulate(inner, x)], x, x)
    subgraphs = [Subgraph([once, making, layer, reading]), *callees, initializer()]
    yield Case("variable_in_loop", subgraphs, [4, [0.5, -1, 2]])

    layer, *callees = counting_loop(resource, lambda index: accumulate(inner, constant(2, "float32")), inner, inner)
    main = Subgraph([once, making, layer, Layer("READ_VARIABLE", layer.outputs[2:], [vector()])])
    yield Case("handle_passed_to_loop", [main, *callees, initializer()], [3])

    choice = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    main = Subgraph([once, making, Layer("IF", [Tensor("bool"), vector()], [vector()], choice), reading])
    then = Subgraph([inner_making, *accumulate(inner, x)], [x], [x])
    for condition in (True, False):
        subgraphs = [main, then, single("MUL", None), initializer()]
        yield Case(f"variable_in_branch_{condition}", subgraphs, [condition, [0.5, -1, 2]])


def cases():
    yield composite()
    yield from branches("same_shape", single("MUL", None))
    yield from branches("other_shape", single("CONCATENATION", None, options("Concatenation")))
    yield from loops()
    for name, distance in ("replacing", 1), ("inserting", 0):
        yield Case(f"while_{name}_rows", replacing_rows(distance), [3, [[0, 1], [2, 3], [4, 5], [6, -1]]])
    yield from variables()
