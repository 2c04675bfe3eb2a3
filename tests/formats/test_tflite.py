"""What a .tflite file holds besides its layers: signatures, other shapes, state, compact weights and metadata."""

import io
import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from support import REFUSALS
from support.cases import control
from support.tflite_files import Layer, Subgraph, Tensor, build, constant, litert, options, pack, record, write
from ulna import formats
from ulna.formats.tflite.metadata import read_metadata
from ulna.graph.metadata import Labels, Metadata, Normalization


def floats(*shape, name=""):
    return Tensor("float32", shape, name=name)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_signatures_choose_a_subgraph_and_its_names():
    model = build(control.single("ADD", None), control.single("MUL", None))
    ends = {side: [record("TensorMap", name=side, tensorIndex=i)] for i, side in enumerate(("inputs", "outputs"))}
    model.signatureDefs = [
        record("SignatureDef", signatureKey=key, subgraphIndex=index, **ends)
        for index, key in enumerate(("double", "square"))
    ]
    assert ulna.load(pack(model), signature="square").run({"inputs": [1, 2, 3]})["outputs"].tolist() == [1, 4, 9]
    assert ulna.load(pack(model)).run({"t0": [1, 2, 3]})["t1"].tolist() == [2, 4, 6]
    with pytest.raises(ulna.Error, match="no signature 'cube'; its signatures are 'double', 'square'"):
        ulna.load(pack(model), signature="cube")


def test_state_lasts_until_reset_and_belongs_to_one_model():
    data = pack(build(*control.running_total()))
    model, other = ulna.load(data), ulna.load(data)

    def total(model):
        (result,) = model.run([1, 1, 1]).values()
        values = result.tolist()
        result[:] = -1  # The caller owns a result, so this must not reach the state.
        return values

    assert [total(model), total(model), total(other)] == [[2, 3, 4], [3, 4, 5], [2, 3, 4]]
    model.reset()
    assert total(model) == [2, 3, 4]


def test_a_loop_that_replaces_rows_keeps_a_fixed_shape():
    assert ulna.load(pack(build(*control.replacing_rows()))).outputs[2].shape == (4, 2)


def test_a_tensor_beyond_32_bits_is_an_error():
    with pytest.raises(ulna.ModelError, match="too large"):
        ulna.load(write(Layer("TILE", [floats(2, 2), constant([2**30, 2**30], "int32")], [floats()])))


def test_a_variable_without_a_value_is_an_error():
    resource, making = control.handle()
    with pytest.raises(ulna.ModelError, match="read before it has a value"):
        ulna.load(write(making, *control.accumulate(resource, floats(3))))


def test_a_subgraph_that_calls_itself_is_an_error():
    layer = Layer("IF", [condition := Tensor("bool")] * 2, [Tensor("bool")], options("If"))
    with pytest.raises(ulna.ModelError, match="without end"):
        ulna.load(pack(build(Subgraph([layer], [condition]))))


def flattening(target, signature=None):
    x, flat, y = floats(1, 2, 3, name="x"), floats(1, 6), floats(1, 6, name="y")
    layers = [Layer("RESHAPE", [x, constant(target, "int32")], [flat]), Layer("ADD", [flat, constant(ramp(6))], [y])]
    model = build(Subgraph(layers))
    model.subgraphs[0].tensors[0].shapeSignature = signature
    return pack(model)


@pytest.mark.parametrize("target", [[1, 6], [1, -1], [-1, 6]])
def test_another_batch_passes_through_a_frozen_reshape(target):
    model = ulna.load(flattening(target), shapes={"x": (4, 2, 3)})
    assert model.outputs[0].shape == (4, 6)
    np.testing.assert_array_equal(model.run(ramp(4, 2, 3))["y"], ramp(4, 6) + ramp(6))


def test_another_batch_is_not_cut_off_by_a_frozen_slice():
    def sliced(operator, *parameters, settings=None):
        inputs = [floats(1, 4, name="x"), *(constant(values, "int32") for values in parameters)]
        model = ulna.load(write(Layer(operator, inputs, [floats(name="y")], settings)), shapes={"x": (2, 4)})
        return model.run(ramp(2, 4))["y"].tolist()

    assert sliced("SLICE", [0, 1], [1, 2]) == sliced("STRIDED_SLICE", [0, 1], [1, 3], [1, 1]) == [[1, 2], [5, 6]]
    with pytest.raises(ulna.InputError, match="drops the batch axis"):
        sliced("STRIDED_SLICE", [0], [1], [1], settings=options("StridedSlice", shrinkAxisMask=1))


def test_shapes_that_the_graph_does_not_allow_are_an_input_error():
    with pytest.raises(ulna.InputError, match=r"does not take the shapes.*cannot reshape"):
        ulna.load(flattening([1, 6]), shapes={"x": (1, 5, 3)})


def test_an_open_axis_takes_any_extent_at_run_time():
    data = flattening([-1, 6], signature=[-1, 2, 3])
    for model in ulna.load(data), ulna.load(data):  # The second comes from the cache.
        assert (model.inputs[0].shape, model.inputs[0].open_axes) == ((1, 2, 3), (0,))
        for batch in (3, 1, 0, 3):
            np.testing.assert_array_equal(model.run(ramp(batch, 2, 3))["y"], ramp(batch, 6) + ramp(6))
        with pytest.raises(ulna.InputError, match="expected the input"):
            model.run(ramp(1, 3, 2))
        model.close()
        with pytest.raises(ulna.Error, match="closed"):
            model.run(ramp(3, 2, 3))
    for fixed in ulna.load(data, shapes={"x": (2, 2, 3)}), ulna.load(flattening([-1, 6])):
        with pytest.raises(ulna.InputError, match="expected the input"):
            fixed.run(ramp(3, 2, 3))


def test_a_late_parameter_may_change_between_runs():
    x, shape, y = floats(12, name="x"), Tensor("int32", (2,), name="shape"), floats(3, 4, name="y")
    model = ulna.load(write(Layer("RESHAPE", [x, shape], [y])))
    for target in ([3, 4], [6, 2], [3, 4]):
        np.testing.assert_array_equal(model.run({"x": ramp(12), "shape": target})["y"], ramp(*target))
    with pytest.raises(ulna.InputError, match=r"RESHAPE .* does not take inputs of these sizes"):
        model.run({"x": ramp(12), "shape": [5, 5]})


def test_stored_shapes_of_results_are_not_trusted():
    x = floats(3)
    assert ulna.load(write(Layer("ADD", [x, x], [floats(7, 7)]))).outputs[0].shape == (3,)


def test_outputs_with_one_name_stay_apart():
    parts = [floats(1, name="part"), floats(1, name="part")]
    outputs = ulna.load(write(Layer("SPLIT", [constant(0, "int32"), floats(2)], parts))).run([4, 5])
    assert {name: array.item() for name, array in outputs.items()} == {"part": 4, "part_3": 5}


def test_one_report_has_unsupported_types_and_operators_of_all_subgraphs():
    words, word = Tensor("string", (3,), name="words"), Tensor("string", (1,), name="word")
    choice = options("If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    layers = [
        Layer("GATHER", [words, constant([0], "int32")], [word]),
        Layer("Tokenize", [word], [tokens := floats(3)]),
        Layer("IF", [Tensor("bool"), floats(3)], [chosen := floats(3)], choice),
        Layer("ADD", [tokens, chosen], [floats(3)]),
    ]
    with pytest.raises(ulna.UnsupportedError, match=r"^3 layer") as error:
        ulna.load(pack(build(Subgraph(layers), control.single("Mystery", None))))
    assert all(text in str(error.value) for text in ("GATHER 'word'", "of type string", "Tokenize", "Mystery"))


def sparse_model(columns):
    """A 4x6 matrix with three blocks of 2x2: two in the first row of blocks, and one in the second."""

    def compressed(name, values):
        return {f"{name}Type": schema.SparseIndexVector.Uint8Vector, name: record("Uint8Vector", values=values)}

    model = build(Subgraph([Layer("DENSIFY", [Tensor("float32", (4, 6), data=ramp(12) + 1)], [floats(4, 6)])]))
    dense = record("DimensionMetadata", denseSize=2)
    sparse = record(
        "DimensionMetadata", format=1, **compressed("arraySegments", [0, 2, 3]), **compressed("arrayIndices", columns)
    )
    model.subgraphs[0].tensors[0].sparsity = record(
        "SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=[dense, sparse, dense, dense]
    )
    return pack(model)


def test_sparse_weights():
    data = sparse_model([0, 2, 1])
    np.testing.assert_array_equal(*ulna.load(data).run({}).values(), *litert(data)({}).values())
    with pytest.raises(ulna.ModelError, match="sparse"):
        ulna.load(sparse_model([0, 3, 1]))


def test_damage_anywhere_in_a_file_with_subgraphs_is_an_ulna_error():
    random, refused = np.random.default_rng(0), 0
    for data in pack(build(*control.running_total())), sparse_model([0, 2, 1]):
        for _ in range(100):
            damaged = bytearray(data)
            damaged[random.integers(8, len(data))] = random.integers(256)
            try:
                ulna.load(bytes(damaged), backends=["reference"])
            except REFUSALS:
                refused += 1
    assert refused > 40


def with_metadata(label_file):
    """One input with a mean of 127.5 and a deviation of 64, and one output whose axis has labels."""
    builder = flatbuffers.Builder()

    def table(slots):
        """A slot holds a byte in a list, or else an offset."""
        builder.StartObject(max(slots) + 1)
        for slot, value in slots.items():
            if isinstance(value, list):
                builder.PrependUint8Slot(slot, *value, 0)
            else:
                builder.PrependUOffsetTRelativeSlot(slot, value, 0)
        return builder.EndObject()

    def only(member):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(member)
        return builder.EndVector()

    mean, std = (builder.CreateNumpyVector(np.array([number], np.float32)) for number in (127.5, 64))
    pixels = table({4: only(table({0: [1], 1: table({0: mean, 1: std})}))})
    scores = table({6: only(table({0: builder.CreateString("labels.txt"), 2: [2]}))})
    builder.Finish(table({3: only(table({2: only(pixels), 3: only(scores)}))}), b"M001")
    model = build(control.single("ADD", None))
    model.metadata = [record("Metadata", name="TFLITE_METADATA", buffer=len(model.buffers))]
    model.buffers.append(record("Buffer", data=list(builder.Output())))
    stream = io.BytesIO(pack(model))
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr(label_file, "cat\r\nred fox\nowl\n")
    return memoryview(stream.getvalue())


def test_metadata():
    normalizations = (Normalization((127.5,), (64,)),)
    labels = Labels(("cat", "red fox", "owl"), of_values=False)
    assert read_metadata(with_metadata("labels.txt")) == Metadata(normalizations, (labels,))
    assert read_metadata(with_metadata("other.txt")) == Metadata(normalizations, (None,))
    assert read_metadata(memoryview(flattening([6]))) == Metadata((None,), (None,))
    with pytest.raises(ulna.ModelError, match="damaged"):
        read_metadata(memoryview(bytes(with_metadata("labels.txt")).replace(b"red fox", b"red fax")))


def test_a_saved_model_keeps_its_metadata(tmp_path):
    ulna.save(data := with_metadata("labels.txt"), path := tmp_path / "model.ulna")
    assert formats.read_metadata(memoryview(path.read_bytes())) == read_metadata(data)


def test_ultralytics_packs_its_metadata_as_json():
    with zipfile.ZipFile(stream := io.BytesIO(flattening([6])), "a") as archive:
        archive.writestr("metadata.json", '{"author": "Ultralytics", "stride": 32}')
    metadata = formats.read_metadata(stream.getbuffer())
    assert (metadata.normalizations, metadata.ultralytics["stride"]) == ((Normalization((0,), (255,)),), "32")
