"""`ulna run` on detectors, and `ulna convert --frame`."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from PIL import Image

from support.command_line import echo, ulna_command
from support.detectors import RAW, RAW_IN_A_WIDE_PHOTO, fixed
from support.tflite_files import Layer, Subgraph, Tensor, build, constant, pack


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (128, 64), (200, 100, 50)).save("photos/wide.png")
    (tmp_path / "yolo.onnx").write_bytes(fixed({}, y=RAW.swapaxes(1, 2)))
    (tmp_path / "bare.onnx").write_bytes(fixed(y=RAW))
    (tmp_path / "labels.txt").write_text("nut\nbolt\n")


def assert_bolt_and_nut(report):
    found = [(entry["label"], entry["score"], entry["box"]) for entry in report["detections"]]
    assert found == [(label, pytest.approx(score), box) for label, score, box in RAW_IN_A_WIDE_PHOTO]


def test_boxes_are_printed_and_drawn():
    lines = ulna_command("run", "yolo.onnx", "photos/wide.png", "--draw", "boxes.png", "--top", 1).out.splitlines()
    assert lines[-2:] == ["1 detection", "    0.9000      1  bolt  left 24  top 12  right 56  bottom 36"]
    changed = (np.asarray(Image.open("boxes.png")) != (200, 100, 50)).any(2)
    assert changed[35, 24:56].all() and not changed[36:].any()


def test_a_folder_is_drawn_into_another():
    (report,) = ulna_command("run", "yolo.onnx", "photos", "--draw", "drawn", "--json").json["files"]
    assert_bolt_and_nut(report)
    assert Image.open("drawn/wide.png.jpg").size == (128, 64)


def test_an_unknown_head_is_asked_for():
    command = ("run", "bare.onnx", "photos/wide.png", "--normalize", "unit", "--json")
    plain = ulna_command(*command)
    assert "detections" not in plain.json and "--head" in plain.err
    ulna_command(*command, "--draw", "boxes.png").assert_refused("--head yolo", status=2)
    ulna_command(*command, "--labels", "labels.txt").assert_refused("--head")
    assert_bolt_and_nut(ulna_command(*command, "--head", "yolo", "--labels", "labels.txt").json)


def test_the_photo_is_not_drawn_over():
    ulna_command("run", "yolo.onnx", "photos/wide.png", "--draw", "photos/wide.png").assert_refused("will not write")


def test_a_post_process_is_found_in_any_order_of_outputs(tmp_path):
    settings = {f"{axis}_scale": 1.0 for axis in "yxhw"} | {"nms_iou_threshold": 0.5, "nms_score_threshold": 0.1}
    settings |= {"num_classes": 2, "max_detections": 3, "max_classes_per_detection": 1}
    np.save("scores.npy", np.float32([[[0, 0.25, 0.75]]]))
    given = [constant(np.zeros((1, 1, 4)), "float32"), Tensor("float32", (1, 1, 3), name="scores")]
    boxes, classes, scores, count = (Tensor("float32", name=name) for name in "bcsn")
    layer = Layer(
        "TFLite_Detection_PostProcess",
        [*given, constant([[0.5, 0.25, 0.5, 0.25]], "float32")],
        [boxes, classes, scores, count],
        custom_options=bytes(flexbuffers.Dumps(settings)),
    )
    image = Tensor("uint8", (1, 8, 8, 3), name="image")
    subgraph = Subgraph([layer], [image, given[1]], [scores, boxes, count, classes])
    (tmp_path / "ssd.tflite").write_bytes(pack(build(subgraph)))
    ulna_command("convert", "ssd.tflite", "ssd.ulna", "--frame", "rgb")
    for model in ("ssd.tflite", "ssd.ulna"):
        report = ulna_command("run", model, "photos/wide.png", "scores.npy", "--labels", "labels.txt", "--json").json
        assert report["detections"] == [{"index": 1, "label": "bolt", "score": 0.75, "box": [16, 16, 48, 48]}]


@pytest.mark.parametrize("frame", ["rgb", "bgr", "nv12"])
def test_a_converted_model_prepares_photos_as_the_command_does(frame, tmp_path):
    (tmp_path / "echo.tflite").write_bytes(pack(echo(Tensor("float32", (1, 4, 4, 3), name="x"))))
    options = ("--letterbox", "--normalize", "raw", "--bgr")
    assert ulna_command("convert", "echo.tflite", "echo.ulna", "--frame", frame, *options).status == 0
    wanted = np.repeat([[114] * 3, [50, 100, 200], [50, 100, 200], [114] * 3], 4, 0).reshape(1, 4, 4, 3)
    for arguments in (["echo.tflite", *options], ["echo.ulna"]):
        assert ulna_command("run", *arguments, "photos/wide.png", "-o", "out.npz").status == 0
        np.testing.assert_allclose(np.load("out.npz")["x out"], wanted, atol=2 * (frame == "nv12"))
    ulna_command("run", "echo.ulna", "photos/wide.png", "--crop").assert_refused("prepares the frames", status=2)


def test_converting_asks_for_what_it_lacks():
    ulna_command("convert", "bare.onnx", "out.ulna", "--crop").assert_refused("--frame", status=2)
    ulna_command("convert", "bare.onnx", "out.ulna", "--frame", "rgb").assert_refused("--normalize", status=2)
