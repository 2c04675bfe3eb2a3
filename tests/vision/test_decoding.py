"""`ulna.vision`: each head, with boxes worked out by hand."""

import subprocess
import sys

import numpy as np
import pytest

import ulna
from support.detectors import RAW, RAW_IN_A_WIDE_PHOTO, SIDE, fixed, table
from ulna.vision import Decoder, draw

WIDE = (64, 128, 3)
SUPPRESSED = table([13, 22, 29, 34, 0.5, 0], [12, 22, 28, 34, 0.9, 1])
SHARES = np.float32([SIDE] * 4 + [1, 1])


def found_by(source, *arguments, shape=WIDE, **options):
    model = ulna.load(source, backends=["reference"])
    (spec,) = model.inputs
    given = np.zeros(spec.shape if len(spec.shape) == 4 else shape, spec.dtype)
    return Decoder(model, *arguments, **options)(model.run(given), shape)


def assert_found(found, wanted):
    assert [each.label for each in found] == [label for label, _, _ in wanted]
    assert [[each.score, *each.box] for each in found] == [pytest.approx([score, *box]) for _, score, box in wanted]


@pytest.mark.parametrize(
    ("model", "head"),
    [
        (fixed({}, y=RAW.swapaxes(1, 2)), None),
        (fixed({}, y=(RAW / SHARES).swapaxes(1, 2)), None),
        (fixed({"task": "pose", "kpt_shape": "[2, 3]"}, y=np.dstack([RAW, RAW + 7]).swapaxes(1, 2)), None),
        (fixed({"args": "{'nms': True}"}, y=SUPPRESSED), None),
        (fixed({"end2end": "True"}, y=SUPPRESSED / SHARES), None),
        (fixed(y=RAW), "yolo"),
        (fixed(y=np.insert(RAW * np.float32([1, 1, 1, 1, 2, 2]), 4, 0.5, axis=2)), "yolov5"),
        (fixed(y=SUPPRESSED), "yolo-nms"),
    ],
    ids=["raw", "shares", "pose", "nms", "end_to_end", "bare", "v5", "bare_nms"],
)
def test_yolo_heads(model, head):
    assert_found(found_by(model, head, labels=["nut", "bolt"] if head else None), RAW_IN_A_WIDE_PHOTO)


def test_the_threshold_and_the_overlap_are_options():
    found = found_by(fixed({}, y=RAW.swapaxes(1, 2)), threshold=0.1, overlap=0.95)
    assert [each.score for each in found] == pytest.approx([0.9, 0.8, 0.5, 0.2])


@pytest.mark.parametrize(("fit", "box"), [("stretch", [20, 20, 128, 40]), ("crop", [42, 20, 102, 40])])
def test_listed_boxes_return_to_the_photo(fit, box):
    model = fixed(boxes=np.float32([[10, 20, 70, 40]]), scores=np.float32([0.5]), labels=np.int64([7]))
    (found,) = found_by(model, fit=fit)
    assert (found.index, found.label, list(found.box)) == (7, None, box)


@pytest.mark.parametrize(("frame", "shape"), [("bgr", WIDE), ("nv12", (96, 128))])
def test_a_saved_model_that_takes_frames_knows_its_geometry(frame, shape, tmp_path):
    ulna.save(ulna.preprocess(fixed({}, y=RAW.swapaxes(1, 2)), frame), tmp_path / "model.ulna")
    assert_found(found_by(tmp_path / "model.ulna", shape=shape), RAW_IN_A_WIDE_PHOTO)


def test_a_compiled_file_is_decoded_without_the_compiler(tmp_path):
    ulna.compile(ulna.preprocess(fixed({}, y=RAW.swapaxes(1, 2))), tmp_path / "model.compiled")
    program = """import sys, numpy, ulna
model = ulna.load_compiled(sys.argv[1])
print(ulna.vision.Decoder(model)(model.run(numpy.zeros((64, 128, 3), "uint8")), (64, 128))[0].box)
print(sorted({"llvmlite", "PIL", "ulna.compiler", "ulna.formats", "ulna.ops"} & set(sys.modules)))"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model.compiled"], text=True)
    assert printed.splitlines() == ["(24.0, 12.0, 56.0, 36.0)", "[]"]


def test_a_yolo_mask_is_cut_to_its_box():
    prototypes = np.zeros((1, 2, 16, 16), np.float32)
    prototypes[0, 1] = np.where(np.arange(16) < 5, -1, 1)  # The edge is at 20 in the input, and 40 in the photo.
    rows = table([20, 28, 16, 12, 0, 0.9, 5, -1])
    (found,) = found_by(fixed({"task": "segment"}, y=rows.swapaxes(1, 2), prototypes=prototypes))
    assert found.region == (slice(12, 36), slice(24, 56))
    np.testing.assert_array_equal(found.mask, np.tile(np.arange(24, 56) < 40, (24, 1)))


CLASSES = np.zeros((1, 8, 8), np.int64)
CLASSES[0, 2:4, 1:5], CLASSES[0, 6:, 7:] = 2, 1


@pytest.mark.parametrize("output", [CLASSES, np.eye(3)[CLASSES], np.eye(3)[CLASSES].transpose(0, 3, 1, 2)])
def test_a_segmenter_gives_each_class_but_the_background(output):
    found = found_by(fixed(y=output), "segments", labels=["background", "cat", "dog"])
    assert [(each.label, each.score, each.box) for each in found] == [
        ("dog", None, (16, 16, 80, 32)),
        ("cat", None, (112, 48, 128, 64)),
    ]
    assert all(each.mask.all() for each in found)


@pytest.mark.parametrize(("low", "high"), [(0.1, 0.9), (-4.0, 4.0)])
def test_a_lone_class_is_a_probability_or_a_logit(low, high):
    (found,) = found_by(fixed(y=np.where(CLASSES == 2, high, low)[..., None]), "segments")
    assert found.box == (16, 16, 80, 32)


def test_what_cropping_hid_has_no_class():
    (found,) = found_by(fixed(y=CLASSES * 0), "segments", fit="crop")
    assert found.box == (32, 0, 96, 64)


def test_drawing_marks_a_copy():
    photo, model = np.full(WIDE, 50, np.uint8), fixed(y=CLASSES)
    changed = (np.asarray(draw(photo, found_by(model, "segments", labels=["background", "", "\x1b"]))) != 50).any(2)
    assert changed[16:32, 16:80].all() and not changed[33:, :90].any() and (photo == 50).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (fixed(y=RAW), {}, "does not say what its outputs mean .* yolo, yolov5"),
        (fixed({"task": "obb"}, y=RAW), {}, "does not say what its outputs mean"),
        (fixed(y=RAW), {"head": "boxes"}, "outputs named boxes"),
        (fixed(y=RAW), {"head": "yolo-nms"}, "not each two corners"),
        (fixed(y=RAW[..., :4]), {"head": "yolo"}, "a score for each class"),
        (fixed(y=np.vstack([RAW, RAW])), {"head": "yolo"}, "not for a batch of 2"),
        (fixed(y=RAW), {"head": "yolo", "labels": ["nut"]}, "1 labels for 2 classes"),
        (fixed(y=RAW), {"head": "ssd"}, "head must be one of"),
        (fixed(y=RAW), {"head": "yolo", "shape": (5,)}, "the photo's shape"),
    ],
    ids=lambda value: "" if isinstance(value, bytes | dict) else value,
)
def test_refusals(model, options, message):
    with pytest.raises(ulna.Error, match=message):
        found_by(model, **options)


def test_names_are_never_run_as_code():
    found = found_by(fixed({"names": "__import__('sys').exit()"}, y=RAW.swapaxes(1, 2)))
    assert [(each.index, each.label) for each in found] == [(1, None), (0, None)]
