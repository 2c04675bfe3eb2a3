"""`ulna.compile` and `ulna.load_compiled`."""

import pickle
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ulna
from support import ROOT
from support.command_line import ulna_command
from support.decoders import CARRY, EMPTY, STEP, conversation
from support.onnx_files import build
from support.tflite_files import litert
from ulna import system
from ulna.runtime import compiled

DIGITS = ROOT / "examples/digits.tflite"
IMAGE = np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 1), np.int8)


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return ulna.compile(DIGITS, tmp_path_factory.mktemp("compiled") / "digits.bin")


def test_it_gives_literts_bits_in_any_process(digits):
    (expected,) = litert(DIGITS.read_bytes())({"image": IMAGE}).values()
    model = ulna.load_compiled(digits, threads=2)
    for copy in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.run(IMAGE)["digit"], expected)


def test_sizes_stay_open_and_state_is_carried(tmp_path):
    model = ulna.load_compiled(ulna.compile(STEP, tmp_path / "step", carry=CARRY))
    for step, (x, expected) in enumerate(conversation([4, 1, 1, 30, 1])):
        np.testing.assert_allclose(model.run({"x": x} | ({} if step else {"past": EMPTY}))["y"], expected, 1e-4, 1e-5)
    with pytest.raises(ulna.InputError, match=r"\[3, 2, 1, 8\]"):
        model.run({"x": np.zeros((3, 2, 1, 8), np.float32)})


def test_loading_imports_only_the_runtime(digits):
    script = "import sys, ulna; ulna.load_compiled(sys.argv[1]).run([[[[0]] * 8] * 8]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, digits], text=True).split()
    shipped = (ROOT / "runtime/pyproject.toml").read_text()
    parts = {name.split(".")[1] for name in modules if name.startswith("ulna.")}
    assert all(f'"ulna/{part}"' in shipped or f'"ulna/{part}.py"' in shipped for part in parts)
    assert not {"llvmlite", "onnx", "platformdirs"} & set(modules)


def test_no_page_is_both_writable_and_executable(digits):
    model = ulna.load_compiled(digits)
    library = model._runner.__self__._library
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        assert not start <= library.addresses[0] < end or line.split()[1] == "r-xp"


@pytest.mark.parametrize("position", [0, 17, 25, 33, 50, 64, 3000, -70, -1])
def test_any_damage_is_refused(digits, tmp_path, position):
    data = bytearray(digits.read_bytes())
    data[position] ^= 4
    for content in (data, digits.read_bytes()[:position]):
        (tmp_path / "damaged").write_bytes(content)
        with pytest.raises(ulna.ModelError, match=r"damaged|not a compiled model"):
            ulna.load_compiled(tmp_path / "damaged")


def test_another_processor_or_release_is_refused_with_the_remedy(digits, tmp_path, monkeypatch):
    foreign = ulna.compile(DIGITS, tmp_path / "other", target="cortex-a7")
    with pytest.raises(ulna.UnsupportedError, match=f"is for cortex-a7, and this machine is {platform.machine()}"):
        ulna.load_compiled(foreign)
    monkeypatch.setattr(system, "processor_flags", set)
    monkeypatch.setattr(system, "hardware_capabilities", lambda: (0, 0))
    with pytest.raises(ulna.UnsupportedError, match=r"lacks .*--target"):
        ulna.load_compiled(digits)
    monkeypatch.setattr(compiled, "release", lambda: "9.0")
    with pytest.raises(ulna.UnsupportedError, match=r"this is 9\.0: compile it again"):
        ulna.load_compiled(digits)


def test_each_loader_takes_only_its_own_files(digits):
    with pytest.raises(ulna.ModelError, match="load_compiled"):
        ulna.load(digits)
    with pytest.raises(ulna.ModelError, match="not a compiled model"):
        ulna.load_compiled(DIGITS)
    with pytest.raises(ulna.Error, match="does not hold the model's graph"):
        ulna.profile(ulna.load_compiled(digits), IMAGE)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [("float[2, 2] x", "[odd] y = Det(x)"), ("float[2, 2] x, int64[1] a", "[odd] y = ReduceSum<keepdims=0>(x, a)")],
)
def test_a_layer_that_is_not_native_fails_by_name_and_leaves_the_old_file(inputs, body, tmp_path):
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(ulna.UnsupportedError, match=r"(?s)cannot be compiled.*'odd'"):
        ulna.compile(build(inputs, body).SerializeToString(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_commands_need_a_flag(tmp_path):
    path, photo = tmp_path / "digits.bin", ROOT / "examples/seven.png"
    assert ulna_command("compile", DIGITS, path).out == f"{path}\n"
    ulna_command("run", path, photo).assert_refused("--compiled")
    assert ulna_command("run", path, photo, "--compiled").out == ulna_command("run", DIGITS, photo).out
    assert ulna_command("bench", path, "--compiled", "--runs", 3, "--json").json["runs"] == 3
    ulna_command("bench", path, "--compiled", "--float16").assert_refused("only --threads", status=2)
    ulna_command("compile", DIGITS, DIGITS).assert_refused("will not write over")
