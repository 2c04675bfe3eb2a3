"""`ulna execute-network`."""

import json
import tempfile
from pathlib import Path

import pytest

from support import onnx_files
from support.command_line import ulna_command
from support.tflite_files import Layer, Tensor, write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Holds a model of a - b in int32 and its negation in float32, and data for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    a, b, difference = (Tensor("int32", (1, 2), name=name) for name in ("a", "b", "difference"))
    real, y = (Tensor("float32", (1, 2), name=name) for name in ("real", "y"))
    layers = Layer("SUB", [a, b], [difference]), Layer("CAST", [difference], [real]), Layer("NEG", [real], [y])
    Path("model.tflite").write_bytes(write(*layers))
    for name, text in {"one": "1, 2", "two": "1.0e1:\t20\n", "four": "1 2 3 4", "real": "0.5 1"}.items():
        Path(name).write_text(text)


def execute(flags, model="model.tflite"):
    return ulna_command("execute-network", "-m", model, "-c", "EthosNAcc,CpuAcc", "-c", "CpuRef", *flags.split())


def results(flags, **more):
    outcome = execute(flags, **more)
    assert outcome.status == 0, outcome.err
    return [line for line in outcome.out.splitlines() if not line.startswith("Inference time: ")]


def test_inputs_are_zeros_or_come_from_files_in_the_order_of_their_names():
    assert results("") == ["y: -0.000000 -0.000000"]
    assert results("-d one,two") == ["y: 9.000000 18.000000"]
    assert results("-d one,two -i b,a -o y") == ["y: -9.000000 -18.000000"]
    assert results("-d four,one -s 2,2:1,2") == ["y: -0.000000 -0.000000 -2.000000 -2.000000"]


@pytest.mark.parametrize("pool", [0, 2])
def test_iterations_go_round_the_sets_of_inputs(pool):
    outcome = execute(f"-d one,two,two,one -I 3 -N -w first,second,third -P {pool} --number-of-threads 1")
    assert [line[:16] for line in outcome.out.splitlines()] == ["Inference time: "] * 3
    assert Path("first").read_text() == Path("third").read_text() == "y, Float32 : 9.0 18.0 "
    assert Path("second").read_text() == "y, Float32 : -9.0 -18.0 "


def test_outputs_are_compared_byte_by_byte():
    results("-d one,two -w saved")
    errors = [line.split(": ")[1] for line in results("-d one,two -N -C saved -B CpuRef -A")]
    assert errors == ["0"] * 3
    assert results("-d two,one -N -C saved")[0].endswith(": 64")  # Two of the eight bytes differ, by 128.


def test_layers_are_printed_saved_drawn_and_timed():
    lines = results("-d one,two -N -p -F -v")
    assert {line["layerName"]: line["data"] for line in map(json.loads, lines)} == {
        "difference": [[-9, -18]],
        "real": [[-9, -18]],
        "y": [[9, 18]],
    }
    assert [path.read_text() for path in sorted(Path().glob("ArmNN*/*.numpy"))] == lines
    assert Path("model.dot").read_text().startswith("digraph Optimized {")
    inference = json.loads("".join(results("-N -e -I 2")))["ArmNN"]["inference_measurements_#1"]
    assert len(inference["Wall clock time_#1"]["raw"]) == 2


def test_open_sizes_need_shapes():
    Path("model.onnx").write_bytes(onnx_files.build("float[N] x", "y = Neg(x)").SerializeToString())
    execute("-d real", "model.onnx").assert_refused("give -s")
    assert results("-d real -s 2", model="model.onnx") == ["y: -0.500000 -1.000000"]


def test_a_flag_with_no_meaning_says_so():
    outcome = execute("-f tflite-binary --enable-fast-math -N")
    assert outcome.status == 0
    assert [line.split()[1] for line in outcome.err.splitlines()] == ["--model-format", "--enable-fast-math"]


def test_a_slow_run_fails():
    outcome = execute("-r 1e-9")
    assert (outcome.status, "over the threshold" in outcome.err) == (1, True)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("-d one", "whole sets"),
        ("-d one,four", "4 numbers"),
        ("-d one,real", "stored values"),
        ("-d one,absent", "absent"),
        ("-i a", "each of the inputs"),
        ("-o z", "no output 'z'"),
        ("-s 1,2", "a shape for each"),
        ("-w x,y", "a file for each"),
        ("-d one,two -w one", "will not write over"),
    ],
)
def test_bad_input_is_refused(flags, phrase):
    execute(flags).assert_refused(phrase)
