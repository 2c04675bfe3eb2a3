"""Exports with open sizes, loops, outputs whose size depends on data, and a carried cache, from C."""

import platform

import numpy as np
import pytest

import ulna
from backends.cpu.test_programs import CONSTANTS, GROWING, NESTED
from support.c_programs import Machine, Subject
from support.decoders import CARRY, STEP, conversation
from support.onnx_files import build, noise, oracle

HERE = {"x86_64": "x86-64-v2", "aarch64": "armv8-a"}[platform.machine()]
TOO_LARGE = -4
DETECTOR = build(
    "float[1, n, 4] boxes, float[1, 2, n] scores",
    """taken = NonMaxSuppression(boxes, scores, most, overlap, least) places = Gather<axis=1>(taken, two)
    y = Gather<axis=1>(boxes, places)""",
    "y, taken",
    most=[50],
    overlap=[0.3],
    least=[0.4],
    two=2,
)


def scene(count):
    random = np.random.default_rng(count)
    corners = random.uniform(0, 50, (1, count, 2))
    boxes = np.concatenate([corners, corners + random.uniform(5, 20, corners.shape)], 2)
    return {"boxes": boxes.astype(np.float32), "scores": random.random((1, 2, count), np.float32)}


@pytest.mark.parametrize("target", [HERE, "cortex-a76", "cortex-a7"])
def test_a_detector_a_decoder_and_loops(target, tmp_path):
    machine, subjects, expected = Machine(target), [], []

    def add(name, model, feeds, wanted, **options):
        ulna.export(model, tmp_path, target=target, name=name, **options)
        subjects.append(Subject(name, feeds, wanted[0]))
        expected.append(wanted)

    scenes, largest = [scene(n) for n in (200, 1, 37, 90)], {"boxes": [1, 200, 4], "scores": [1, 2, 200]}
    add("detector", DETECTOR.SerializeToString(), scenes, list(map(oracle(DETECTOR), scenes)), max_shapes=largest)
    tokens, results = zip(*conversation([5, 1, 1, 9]), strict=True)
    largest = {"x": [1, 2, 9, 8], "past": [1, 2, 16, 8]}
    add("decoder", STEP, [{"x": x} for x in tokens], [{"y": y} for y in results], max_shapes=largest, carry=CARRY)
    for name, body, outputs, tail in (("growing", GROWING, "y, z", (3,)), ("nested", NESTED, "y", ())):
        loop = build(f"float{['r', *tail]} x, int64 n".replace("'", ""), body, outputs, **CONSTANTS)
        feeds = [{"x": noise(rows, *tail), "n": np.array(n)} for rows, n in ((2, 5), (8, 20), (1, 1), (3, 2))]
        options = {"max_shapes": {"x": [8, *tail]}, "max_count": 40}
        add(name, loop.SerializeToString(), feeds, list(map(oracle(loop), feeds)), **options)

    for steps, wanted in zip(machine.perform(tmp_path, subjects, "issss"), expected, strict=True):
        assert [status for status, _ in steps] == [0] * 5
        for (_, outputs), want in zip(steps[1:], wanted, strict=True):
            for name, array in want.items():
                np.testing.assert_allclose(outputs[name], array, 1e-4, 1e-5, strict=True)


def test_what_exceeds_the_maximum_fails_and_leaves_the_state(tmp_path):
    ulna.export(STEP, tmp_path, target=HERE, max_shapes={"x": [1, 2, 4, 8], "past": [1, 2, 6, 8]}, carry=CARRY)
    (first, _), (second, expected) = conversation([4, 2])
    feeds = [{"x": x} for x in (first, noise(1, 2, 5, 8), noise(1, 2, 3, 8), second)]
    (steps,) = Machine(HERE).perform(tmp_path, [Subject("net", feeds, {"y": expected})], "issss")
    assert [np.sign(status) if status > 0 else status for status, _ in steps] == [0, 0, TOO_LARGE, 1, 0]
    np.testing.assert_allclose(steps[-1][1]["y"], expected, 1e-4, 1e-5)
    assert "#define NET_INPUT0_OPEN_AXES 0x4\n" in (tmp_path / "net.h").read_text()


def test_every_open_size_needs_a_bound(tmp_path):
    loop = build("float[r, 3] x, int64 n", GROWING, "y, z", **CONSTANTS).SerializeToString()
    with pytest.raises(ulna.InputError, match=r"--max-shape.* 'x'"):
        ulna.export(loop, tmp_path)
    with pytest.raises(ulna.InputError, match=r"Loop.*--max-count"):
        ulna.export(loop, tmp_path, max_shapes={"x": [8, 3]})
