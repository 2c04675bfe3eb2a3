"""The movement operators in every type and on both backends, against NumPy."""

import itertools

import numpy as np
import pytest

import ulna
from ulna.graph import Element, Graph, Quantization, constant, placeholder
from ulna.graph.dimensions import substitute, symbol
from ulna.graph.rewrite import apply
from ulna.ops import layouts
from ulna.ops.movement import Broadcast, Pad, PadMode, Slice

ELEMENTS = {
    **{name: Element(name) for name in ("float32", "float16", "bfloat16", "int32", "int64", "bool")},
    "qasymmu8": Element("uint8", Quantization(0.5, 10)),
    "qasymms8": Element("int8", Quantization(0.25, -7)),
    "qsymms16": Element("int16", Quantization(0.125)),
}
pytestmark = pytest.mark.filterwarnings("error")
on_both_backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def numbered(element, shape):
    """Stored values that tell the positions apart, as far as the type allows."""
    codes = np.random.default_rng(0).permutation(int(np.prod(shape))).reshape(shape) % 120 + 1
    return codes % 3 == 0 if element.dtype == bool else codes.astype(element.dtype)


def assert_computes(backend, element, shape, build, expect, given_shape=None):
    """`build` makes a list of values from the input, and `expect` the same list from its array."""
    x, array = placeholder(element.of_shape(shape), "x"), numbered(element, given_shape or shape)
    values = build(x)
    model = ulna.load(Graph([x], values, [f"y{i}" for i in range(len(values))]), backends=[backend], threads=1)
    for value, got, want in zip(values, model.run(array).values(), expect(array), strict=True):
        assert (value.element, got.dtype, got.shape) == (element, element.dtype, want.shape)
        assert got.tobytes() == want.tobytes()


PADDINGS = [
    ((3, 3), ((2, 2), (2, 2))),
    ((2, 2, 2), ((0, 1), (2, 1), (2, 2))),
    ((2, 2, 3, 2), ((1, 1), (2, 1), (3, 1), (1, 1))),
]


@on_both_backends
@pytest.mark.parametrize(("shape", "padding"), PADDINGS)
@pytest.mark.parametrize(
    ("name", "zero", "one"), [("float32", 0, 1), ("bfloat16", 0, 1), ("qasymmu8", 10, 12), ("qsymms16", 0, 8)]
)
def test_pad_takes_a_real_value(backend, shape, padding, name, zero, one):
    assert_computes(
        backend,
        ELEMENTS[name],
        shape,
        lambda x: [apply(Pad(padding), x), apply(Pad(padding, 1), x)],
        lambda a: [np.pad(a, padding, constant_values=np.array(code).astype(a.dtype)) for code in (zero, one)],
    )


@on_both_backends
@pytest.mark.parametrize("mode", [mode for mode in PadMode if mode is not PadMode.CONSTANT], ids=repr)
def test_pad_repeats_the_input_even_beyond_its_own_extent(backend, mode):
    shape, padding = PADDINGS[2]
    assert_computes(
        backend,
        ELEMENTS["qasymmu8"],
        shape,
        lambda x: [apply(Pad(padding, mode=mode), x), apply(Pad(((0, 0), (0, 0), (0, 0), (7, 12)), mode=mode), x)],
        lambda a: [np.pad(a, widths, mode.name.lower()) for widths in (padding, ((0, 0), (0, 0), (0, 0), (7, 12)))],
    )


def test_mirror_modes_by_hand():
    row = constant([1, 2, 3])
    assert apply(Pad(((2, 1),), mode=PadMode.REFLECT), row).data.tolist() == [3, 2, 1, 2, 3, 2]
    assert apply(Pad(((2, 1),), mode=PadMode.SYMMETRIC), row).data.tolist() == [2, 1, 1, 2, 3, 3]


def naive_space_to_depth(array):
    return np.concatenate([array[:, row::2, column::2] for row in range(2) for column in range(2)], axis=-1)


def all_masks(x):
    masks = {"begin_mask": 0b00001, "end_mask": 0b10000, "ellipsis_mask": 0b00100, "new_axis_mask": 0b00010}
    return layouts.strided_slice(
        x, [1, 0, 0, -1, 4], [1, 0, 0, 0, 0], [1, 1, 1, 1, -2], shrink_axis_mask=0b01000, **masks
    )


LAYOUTS = {
    "transpose": (lambda x: [layouts.transpose(x, (0, 2, -1, 1))], lambda a: [a.transpose(0, 2, 3, 1)]),
    "reshape": (lambda x: [layouts.reshape(x, (2, 2, -1, 3, 2))], lambda a: [a.reshape(2, 2, 4, 3, 2)]),
    "channel_shuffle": (lambda x: [layouts.channel_shuffle(x, 2, -1)], lambda a: [a[..., [0, 3, 1, 4, 2, 5]]]),
    "strided_slice": (lambda x: [all_masks(x)], lambda a: [a[:1, None, ..., -1, 4::-2]]),
    "stack": (lambda x: [layouts.stack([x, layouts.reverse(x, [0])], -2)], lambda a: [np.stack([a, a[::-1]], -2)]),
    "concatenate": (
        lambda x: [layouts.concatenate([x, layouts.subscript(x, [..., slice(2)])], 3)],
        lambda a: [np.concatenate([a, a[..., :2]], 3)],
    ),
    "split": (
        lambda x: [*layouts.split(x, 2, 1), *layouts.split(x, [1, -1], -1)],
        lambda a: [*np.split(a, 2, 1), *np.split(a, [1], -1)],
    ),
    "squeeze": (lambda x: [layouts.squeeze(layouts.reshape(x, (1, 16, 1, 6)))], lambda a: [a.reshape(16, 6)]),
    "space_to_depth": (lambda x: [layouts.space_to_depth(x, 2)], lambda a: [naive_space_to_depth(a)]),
    "mirror": (
        lambda x: [
            apply(Pad(((0, 0), (2, 1), (0, 0), (0, 0)), mode=m), x) for m in (PadMode.REFLECT, PadMode.SYMMETRIC)
        ],
        lambda a: [a[:, [2, 1, 0, 1, 2, 3, 2]], a[:, [1, 0, 0, 1, 2, 3, 3]]],
    ),
}


@on_both_backends
@pytest.mark.parametrize("name", ELEMENTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_in_every_type(backend, name, layout):
    assert_computes(backend, ELEMENTS[name], (2, 4, 2, 6), *LAYOUTS[layout])


@on_both_backends
@pytest.mark.parametrize("layout", ["channel_shuffle", "stack", "concatenate", "split", "space_to_depth", "mirror"])
def test_layout_of_symbolic_extents(backend, layout):
    shape = (symbol("batch"), symbol("height"), 2, 6)
    assert_computes(backend, ELEMENTS["float32"], shape, *LAYOUTS[layout], given_shape=(2, 4, 2, 6))


def test_depth_to_space_orders():
    x = constant(np.arange(8).reshape(1, 1, 1, 8))
    assert layouts.depth_to_space(x, 2).data.ravel().tolist() == [0, 1, 2, 3, 4, 5, 6, 7]
    assert layouts.depth_to_space(x, 2, blocks_last=True).data.ravel().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_bounds_are_pythons_for_every_value_of_a_symbol(step):
    n = symbol("n")
    for ends in itertools.product([None, 0, 2, -1, -4, 2**63 - 1, -(2**63), n - 1, n - 3, n // 2], repeat=2):
        formulas = layouts.slice_bounds(n, *ends, step)
        for extent in range(6):
            first, count, start, stop = (substitute(end, {"n": extent}) for end in (*formulas, *ends))
            assert [first + index * step for index in range(count)] == list(range(extent))[start:stop:step]


def test_a_slice_keeps_the_scales_of_its_channels():
    weights = constant(np.ones((4, 2), np.int8), Quantization([1, 2, 3, 4], 0, axis=0))
    assert layouts.subscript(weights, [slice(None, None, -2)]).element.quantization.scales == (4, 2)


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda x: apply(Slice((1, 0), (2, 3), (1, 1)), x), "do not lie within axis 0"),
        (lambda x: apply(Slice((0, 1), (2, 3), (1, -1)), x), "do not lie within axis 1"),
        (lambda x: apply(Slice((0, 0), (-1, 3), (1, 1)), x), "negative|do not lie"),
        (lambda x: apply(Pad(((0, -1), (0, 0))), x), "must not be negative"),
        (lambda x: apply(Broadcast((4, 3)), x), "cannot broadcast"),
        (lambda x: layouts.subscript(x, [2]), "do not lie within axis 0"),
        (lambda x: layouts.subscript(x, [0, 0, 0]), "too many indices"),
        (lambda x: layouts.split(x, 2, 1), "cannot split"),
        (lambda x: layouts.split(x, [4, -1], 1), "do not lie|cannot split"),
        (lambda x: layouts.squeeze(x, [0]), "cannot squeeze"),
        (lambda x: layouts.channel_shuffle(x, 2, 1), "no multiple of 2"),
        (lambda x: layouts.concatenate([x, layouts.transpose(x, (1, 0))], 0), "cannot concatenate"),
    ],
)
def test_mistakes_are_named(build, problem):
    with pytest.raises(ulna.ModelError, match=problem):
        build(placeholder(Element("float32").of_shape((2, 3))))
