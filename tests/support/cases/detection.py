"""Detection post-processing and non-max suppression."""

import numpy as np
from flatbuffers import flexbuffers

from support.cases import Case, activation, seeded
from support.tflite_files import Layer, Tensor, constant

ANCHORS, CLASSES = 37, 5


def post_process(name, dtype="float32", background=1, coordinates=4, **fields):
    name, settings = f"detection_{name}_{dtype}", {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    settings |= {"num_classes": CLASSES, "max_detections": 4, "max_classes_per_detection": 1}
    settings |= {"nms_iou_threshold": 0.4, "nms_score_threshold": 0.25} | fields
    random = seeded(name)
    priors = random.uniform(0.2, 0.6, (ANCHORS, 4))
    encodings, shape = activation(dtype, (1, ANCHORS, coordinates)), (1, ANCHORS, CLASSES + background)
    if dtype == "uint8":
        anchors, scores = constant(priors * 256, dtype, scale=1 / 256), Tensor(dtype, shape, 1 / 8, 1)
        # Few codes, so that scores tie with each other and with the threshold.
        inputs = [random.integers(0, 256, encodings.shape), random.integers(0, 6, shape)]
    else:
        anchors, scores, inputs = constant(priors, dtype), Tensor(dtype, shape), None
    outputs, stored = [Tensor("float32") for _ in range(4)], bytes(flexbuffers.Dumps(settings))
    layer = Layer("TFLite_Detection_PostProcess", [encodings, scores, anchors], outputs, custom_options=stored)
    return Case(name, [layer], inputs)


def suppression(name, limit, overlap, score, *sigma, inputs=None):
    count = len(inputs[1]) if inputs else ANCHORS
    parameters = [constant(limit, "int32"), *(constant(value, "float32") for value in (overlap, score, *sigma))]
    outputs = [Tensor("int32"), *[Tensor("float32")] * len(sigma), Tensor("int32")]
    given = [Tensor("float32", (count, 4)), Tensor("float32", (count,)), *parameters]
    return Case(f"suppression_{name}", [Layer(f"NON_MAX_SUPPRESSION_V{4 + len(sigma)}", given, outputs)], inputs)


def cases():
    # LiteRT leaves the unused rows of its fast form unwritten, so those cases fill every row.
    for dtype in ("float32", "uint8"):
        yield post_process("fast", dtype)
        yield post_process("regular", dtype, use_regular_nms=True, detections_per_class=2, max_detections=7)
        yield post_process("padded", dtype, use_regular_nms=True, max_detections=90)
    yield post_process("three_classes", background=0, coordinates=6, max_classes_per_detection=3)
    yield suppression("hard", 6, 0.2, 0.0)
    yield suppression("padded", 50, 0.3, 1.0, 0.0)
    yield suppression("soft", 30, 0.6, 0.3, 0.1)
    halves = np.array([[0, 0, 2, 2], [0, 0, 1, 2], [6, 6, 5, 5], [7, 7, 8, 8]])
    yield suppression("at_thresholds", 4, 0.5, 0.25, inputs=[halves, [0.9, 0.8, 0.7, 0.25]])
