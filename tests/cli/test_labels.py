"""Label files as people save them, and those packed in a model."""

import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

from support.command_line import echo, ulna_command, write_echo
from support.tflite_files import Tensor, pack

ANIMALS = ["cat", "sea lion", "émeu"]


@pytest.fixture
def classify(tmp_path):
    """Scores fall with the index, so the classes come out in their order."""
    model = write_echo(tmp_path, Tensor("float32", (1, 3), name="x"))
    np.save(tmp_path / "x.npy", np.float32([[3, 2, 1]]))

    def run(text, encoding="utf-8"):
        (tmp_path / "labels.txt").write_bytes(text.encode(encoding))
        return ulna_command("run", model, tmp_path / "x.npy", "--labels", tmp_path / "labels.txt", "--json")

    return run


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("cat\nsea lion\némeu", ANIMALS),
        ("\ufeffcat\r\nsea lion \r\némeu\r\n\r\n", ANIMALS),
        ("cat\rsea lion\rémeu\r", ANIMALS),
        ("\ncat\n\nsea lion\n\némeu\n", ANIMALS),
        ("0 cat\n1  sea lion\n2\témeu\n", ANIMALS),
        ("2: émeu\n0: cat\n1: sea lion\n", ANIMALS),
        ("0,cat\n1,sea lion\n2,émeu\n", ANIMALS),
        ("1. cat\n2. sea lion\n3. émeu\n", ANIMALS),
        ("__background__\ncat\nsea lion\némeu\n", ANIMALS),
        ("0 ???\n1 cat\n2 sea lion\n3 émeu\n", ANIMALS),
        ("cat\ndog\n", ["background", "cat", "dog"]),
        ("1 cat\n2 dog\n", ["background", "cat", "dog"]),
        ("0 cat\n2 dog\n", ["cat", "", "dog"]),
        ("cat\n\ndog\n", ["cat", "", "dog"]),
        ("7\n8\n9\n", ["7", "8", "9"]),
        ("5 euro\n10 euro\n20 euro\n", ["5 euro", "10 euro", "20 euro"]),
    ],
)
def test_label_files(classify, text, names):
    assert [entry["label"] for entry in classify(text).json["outputs"][0]["classes"][0]] == names


def test_an_assumed_background_is_told(classify):
    assert "class 0 is taken to be the background" in classify("cat\ndog\n").err


def test_labels_that_do_not_fit(classify):
    classify("name\ncat\ndog\nemu\n").assert_refused("the 4 labels", "[1, 3]")
    classify("background\ncat\n").assert_refused("the 2 labels")
    classify(" \n").assert_refused("no labels")
    classify("cat\ndog\nemu", "utf-16").assert_refused("not UTF-8")


def metadata(mean, std, label_kind):
    """The metadata flatbuffer of one image input and one output with labels.txt, written by slot."""
    builder = flatbuffers.Builder()

    def table(offsets, codes=()):
        builder.StartObject(8)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, code in dict(codes).items():
            builder.PrependUint8Slot(slot, code, 0)
        return builder.EndObject()

    def listed(item):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    normalization = table(
        {0: builder.CreateNumpyVector(np.float32(mean)), 1: builder.CreateNumpyVector(np.float32(std))}
    )
    image = table({4: listed(table({1: normalization}, {0: 1}))})
    output = table({6: listed(table({0: builder.CreateString("labels.txt")}, {2: label_kind}))})
    builder.Finish(table({3: listed(table({2: listed(image), 3: listed(output)}))}), b"M001")
    return np.frombuffer(builder.Output(), np.uint8)


def run_with_metadata(folder, label_kind, *options):
    """The model gives back 2 x 2 grey pixels as four scores, which its own normalization makes 1, 3, 0 and 2."""
    model = echo(Tensor("float32", (1, 2, 2, 1), name="x"))
    model.buffers[1].data = np.int32([1, 1, 1, 4]).view(np.uint8)
    model.buffers.append(schema.BufferT(data=metadata([10], [20], label_kind)))
    model.metadata = [schema.MetadataT(name="TFLITE_METADATA", buffer=len(model.buffers) - 1)]
    (folder / "model.tflite").write_bytes(pack(model))
    with zipfile.ZipFile(folder / "model.tflite", "a") as packed:
        packed.writestr("labels.txt", "a\nb\nc\nd\n")
    Image.fromarray(np.uint8([[30, 70], [10, 50]])).save(folder / "x.png")
    return ulna_command("run", folder / "model.tflite", folder / "x.png", "--json", *options).json["outputs"][0]


def test_metadata_gives_normalization_and_labels(tmp_path):
    output = run_with_metadata(tmp_path, 2)
    assert output["values"] == [1, 3, 0, 2]
    assert [entry["label"] for entry in output["classes"][0]] == ["b", "d", "a", "c"]


def test_metadata_names_class_numbers(tmp_path):
    assert run_with_metadata(tmp_path, 3)["labels"] == ["b", "d", "a", "c"]


def test_options_come_before_metadata(tmp_path):
    (tmp_path / "own.txt").write_text("w\nx\ny\nz\n")
    output = run_with_metadata(tmp_path, 2, "--normalize", "raw", "--labels", tmp_path / "own.txt", "--top", "1")
    assert output["classes"] == [[{"index": 1, "label": "x", "score": 70}]]
