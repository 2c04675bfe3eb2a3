"""The `opencl` backend as a user meets it: devices, placement, the cache, the tuner, threads and errors."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import ulna
from support import ROOT
from support.command_line import ulna_command
from support.opencl_devices import baseline, device  # noqa: F401
from support.opencl_graphs import compiled
from support.tflite_files import Layer, Tensor, constant, write
from ulna.backends import Options
from ulna.backends.opencl import OpenclBackend, devices
from ulna.graph import Element, Graph, Node, placeholder
from ulna.graph.dimensions import symbol
from ulna.ops.linear import MatMul

# ruff: noqa: F811
X, WEIGHTS = np.float32([[0.5, -1, 2]]), np.float32([[1, 2, 3], [0, -1, 1], [0.5, 0, 0]])


def chain(*operators):
    """Each layer is named for its position."""
    tensors = [Tensor("float32", (1, 3), name=name) for name in ("x", *map(str, range(len(operators))))]
    weights = {"FULLY_CONNECTED": [constant(WEIGHTS, "float32")]}
    return write(
        *(Layer(name, [tensors[n], *weights.get(name, [])], [tensors[n + 1]]) for n, name in enumerate(operators))
    )


DENSE = chain("FULLY_CONNECTED")


def test_devices_are_listed_and_chosen(device):
    assert ulna_command("devices").out.startswith(f"0  {device.name} ({device.kind})\n")
    assert ulna_command("devices", "--json").json["devices"][0]["name"] == device.name
    assert devices.choose(0) == devices.choose("0") == devices.choose(device.name[1:].upper()) == device
    for wanted in (99, "no such device"):
        with pytest.raises(ulna.Error, match=f"there is no OpenCL device {wanted!r}; the devices are 0: "):
            ulna.load(DENSE, backends=["opencl", "cpu"], device=wanted)


@pytest.mark.parametrize("option", [{"device": 1.5}, {"device": True}, {"tuning": "fast"}, {"tuning_file": 3}], ids=str)
def test_bad_options_are_refused(option):
    with pytest.raises(ulna.Error, match=f"{next(iter(option))} must be"):
        ulna.load(DENSE, **option)


@pytest.mark.parametrize("lacking", ["pyopencl", "a driver"])
def test_what_is_missing_is_named(lacking, monkeypatch, caplog):
    if lacking == "pyopencl":
        monkeypatch.setitem(sys.modules, "pyopencl", None)
    else:
        monkeypatch.setattr(pytest.importorskip("pyopencl"), "get_platforms", list)
    advice = "pip install pyopencl" if lacking == "pyopencl" else "install your GPU's OpenCL driver"
    ulna_command("devices").assert_refused(advice)
    with pytest.raises(ulna.UnsupportedError) as error:
        ulna.load(DENSE, backends=["opencl"])
    assert advice in str(error.value)
    caplog.clear()
    assert ulna.load(DENSE, backends=["opencl", "reference"]).placement[0].backend == "reference"
    assert [advice in record.message for record in caplog.records if record.levelno == logging.WARNING] == [True]


def test_float64_is_used_where_the_device_has_it(device):
    if not device.float64:
        pytest.skip("the device has no float64")
    np.testing.assert_allclose(ulna.load(chain("SIN"), backends=["opencl"]).run(X)["0"], np.sin(X), rtol=1e-6)


def test_a_cheap_node_does_not_split_a_partition_and_a_costly_one_does(baseline):
    model = ulna.load(chain("SIN", "ABS", "SIN", "FULLY_CONNECTED", "SIN"), backends=["opencl", "cpu", "reference"])
    assert [entry.backend for entry in model.placement] == ["cpu", "cpu", "cpu", "opencl", "cpu"]
    assert model.placement[0].declined == (("opencl", "it needs float64, which the device lacks"),)
    assert model.placement[1].declined == (("opencl", "it is too little work to be worth leaving cpu for"),)
    np.testing.assert_allclose(model.run(X)["4"], np.sin(np.sin(np.abs(np.sin(X))) @ WEIGHTS.T), atol=1e-5)


def test_a_warm_start_uses_the_cached_binary_and_no_generator(baseline, tmp_path):
    (tmp_path / "model").write_bytes(DENSE)
    ulna.load(tmp_path / "model", backends=["opencl"])
    script = f"""
import sys, numpy, pyopencl, ulna
build = pyopencl.Program
pyopencl.Program = lambda context, devices, binaries: build(context, devices, binaries)
print(ulna.load(sys.argv[1], backends=["opencl"]).run(numpy.float32({X.tolist()}))["0"].tolist())
print([name for name in sys.modules if name.startswith(("ulna.ops", "ulna.backends.opencl.kernels"))])
"""
    printed = subprocess.run([sys.executable, "-c", script, tmp_path / "model"], capture_output=True, text=True)
    assert printed.stdout.splitlines() == [str((X @ WEIGHTS.T).tolist()), "[]"], printed.stderr


def square(rows):
    x, y = (placeholder(Element(np.dtype(np.float32)).of_shape((n, 3)), name) for n, name in ((rows, "x"), (3, "y")))
    return Graph([x, y], [Node(MatMul(), [x, y]).output], ["z"])


def test_a_binary_that_the_driver_refuses_is_compiled_again(baseline):
    backend = OpenclBackend(Options())
    program = backend.restore(replace(backend.compile(square(1)).save(), binary=b"for another driver"))
    np.testing.assert_array_equal(program.run([X, WEIGHTS], {})[0], X @ WEIGHTS)


def test_any_size_and_any_strides(baseline):
    model = ulna.load(square(symbol("rows")), backends=["opencl"])
    for x in (X, X[:0]):
        np.testing.assert_array_equal(model.run({"x": x, "y": WEIGHTS.T})["z"], x @ WEIGHTS.T)


@pytest.mark.parametrize("borrows", [pytest.param(False, marks=pytest.mark.whole_table), True])
def test_a_shared_output_is_reused_only_when_the_caller_has_let_go(device, borrows):
    graph = square(symbol("rows"))
    program = compiled(graph, replace(device, shares_memory=True, borrows_inputs=borrows))
    x = np.arange(3 * 6000 + 1, dtype=np.float32)[1:].reshape(-1, 3)  # No vector of it is aligned.
    x.flags.writeable = False

    def times(factor, rows=6000):
        return program.run([x[:rows], factor * WEIGHTS], {"rows": rows})[0]

    held = [times(factor)[1:] for factor in range(4)]
    np.testing.assert_array_equal(held, [x[1:] @ (factor * WEIGHTS) for factor in range(4)])
    addresses = {part.ctypes.data - 12 for part in held}
    assert len(addresses) == 4
    assert not times(1).flags.owndata
    del held[1:]
    for rows in (6000, 2, 5900, 0, 6000):
        np.testing.assert_array_equal(times(5, rows), x[:rows] @ (5 * WEIGHTS))
    program = None
    np.testing.assert_array_equal(held[0], 0)


def test_many_threads_run_one_model(baseline):
    model = ulna.load(DENSE, backends=["opencl"])
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda n: model.run(X * n)["0"], range(200)))
    np.testing.assert_array_equal(outputs, [X * n @ WEIGHTS.T for n in range(200)])


def test_a_failed_check_is_an_error_of_that_run_alone(baseline):
    indices, found = Tensor("int32", (5,), name="indices"), Tensor("float32", (5,), name="found")
    model = ulna.load(write(Layer("GATHER", [constant(X[0], "float32"), indices], [found])), backends=["opencl"])
    with pytest.raises(ulna.InputError, match="found"):
        model.run(np.int32([0, 1, 2**31 - 1, 1, -9]))
    np.testing.assert_array_equal(model.run(np.int32([2, 1, 0, 0, 2]))["found"], X[0, [2, 1, 0, 0, 2]])


@pytest.mark.whole_table
def test_the_benchmark_says_what_kind_of_device_it_timed(device, tmp_path):
    (tmp_path / "dense.tflite").write_bytes(DENSE)
    script = ROOT / "benchmarks/compare.py"
    command = [sys.executable, script, tmp_path, "--seconds=0", "--backends=cpu", "--backends=opencl"]
    table = subprocess.check_output(command, text=True)
    assert "| Ulna (cpu) | Ulna (opencl) | LiteRT |" in table
    assert f"opencl ran on {device.name}" in table
    assert ("is a CPU device" in table) == (device.kind == "CPU")


@pytest.mark.parametrize("text", ["my notes", "[]", '{"format": "ulna opencl tuning 1", "devices": {"a": {"b": {}}}}'])
def test_another_file_is_not_overwritten_by_the_tuner(device, tmp_path, text):
    (tmp_path / "model").write_bytes(DENSE)
    (path := tmp_path / "notes").write_text(text)
    flags = "--backends", "opencl", "--device", "0", "--tuning", "rapid", "--tuning-file", path
    ulna_command("bench", tmp_path / "model", *flags).assert_refused("is not a tuning file")
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("driver", "processor", "lanes", "works"),
    [
        ("3.0-rc2", "generic", 16, False),
        ("3.1", "generic", 8, False),
        ("3.0-rc2", "znver3", 16, False),
        ("3.0-rc2", "znver3", 8, True),
        ("7.1", "generic", 16, True),
    ],
)
def test_a_pocl_that_misnames_the_processor_is_declined(driver, processor, lanes, works, monkeypatch):
    handle = Mock(driver_version=driver, native_vector_width_float=lanes)
    handle.version = f"OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-{processor}"
    handle.platform.name, handle.platform.get_devices = "Portable Computing Language", lambda: [handle]
    monkeypatch.setattr(pytest.importorskip("pyopencl"), "get_platforms", lambda: [handle.platform])
    monkeypatch.setattr(devices, "_described", lambda handle: handle)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    if works:
        assert devices.listed() == [handle]
    else:
        ulna_command("devices").assert_refused("conda-forge pocl-cpu")


def test_rusticl_without_its_variable_is_named(monkeypatch):
    rusticl = SimpleNamespace(name="rusticl", get_devices=list)
    monkeypatch.setattr(pytest.importorskip("pyopencl"), "get_platforms", lambda: [rusticl])
    monkeypatch.delenv("RUSTICL_ENABLE", raising=False)
    ulna_command("devices").assert_refused("RUSTICL_ENABLE")
