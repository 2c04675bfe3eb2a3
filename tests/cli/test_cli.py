"""The commands, and how they fail."""

import contextlib
import io
import os
import pty
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ulna
from support import ROOT
from support.command_line import ulna_command, write_echo
from support.tflite_files import Layer, Tensor, write
from ulna.cli import terminal

EXAMPLES = ROOT / "examples"
DIGITS, SEVEN = EXAMPLES / "digits.tflite", EXAMPLES / "seven.png"


@pytest.fixture(autouse=True)
def pair(tmp_path, monkeypatch):
    """A folder to work in, with echo.tflite of two inputs and an array for each."""
    monkeypatch.chdir(tmp_path)
    write_echo(tmp_path, Tensor("float32", (1, 3), name="a"), Tensor("int8", (2,), 0.5, 1, name="b"))
    np.save("a.npy", np.float32([[1, 2, 6]]))
    np.save("b.npy", np.int8([3, -5]))


def values(*arguments):
    return [output["values"] for output in ulna_command("run", "echo.tflite", *arguments, "--json").json["outputs"]]


def test_inputs_go_by_order_or_by_name():
    a, b = np.load("a.npy"), np.load("b.npy")
    np.savez("named.npz", b=b, a=a)
    np.savez("ordered.npz", a, b)
    np.save("lr=0.1.npy", a)
    for arguments in [
        "a.npy b.npy",
        "b=b.npy a=a.npy",
        "b.npy a=a.npy",
        "named.npz",
        "ordered.npz",
        "b=named.npz a.npy",
        "lr=0.1.npy b.npy",
        "a=lr=0.1.npy b.npy",
    ]:
        assert values(*arguments.split()) == [[1, 2, 6], [1, -3]], arguments


def test_arrays_are_converted_where_there_is_one_meaning():
    np.save("a.npy", np.array([1, 2, 6], ">f8"))
    np.save("codes.npy", np.array([3, -5]))
    np.save("real.npy", np.array([1.1, -3.0]))
    assert values("a.npy", "codes.npy") == values("a.npy", "real.npy") == [[1, 2, 6], [1, -3]]


def test_numbers_in_text():
    Path("a.csv").write_bytes(b"\xef\xbb\xbf1, 2\r\n6e0\r\n\r\n")
    Path("b.txt").write_text("[ 3 -5]")
    assert values("a.csv", "b.txt") == [[1, 2, 6], [1, -3]]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("a.npy", "the input 'b' is missing"),
        ("a.npy b.npy b.npy", "3 inputs are too many"),
        ("c=a.npy", "there is no input 'c'. The model takes 'a' float32[1, 3], 'b' int8[2]"),
        ("a=a.npy a=a.npy", "given twice"),
        ("b.npy a.npy", "expected the input 'a' float32[1, 3], but got int8"),
        ("a.npy unsigned.npy", "expected the input 'b' int8[2], but got uint8[2]"),
        ("a.npy large.npy", "values from 0 to 200 do not fit"),
        ("a=gone.npy", "there is no file gone.npy"),
        ("cut.npy b.npy", "cannot read the arrays in cut.npy"),
        ("objects.npy b.npy", "cannot read the arrays in objects.npy"),
        ("other.zip", "other things than arrays"),
        ("words.txt b.npy", "'width'"),
        ("short.txt b.npy", "the 2 numbers in short.txt do not fill"),
        ("a.npy b.npy --backends cpu,gpu", "there is no backend 'gpu'"),
        ("a.npy b.npy --shape c=1,2", "there is no input 'c'"),
        ("a.npy b.npy --signature other", "no signature 'other'"),
        ("a.npy b.npy -o missing/out.npz", "there is no folder missing"),
    ],
)
def test_a_mistake_gets_one_message(arguments, phrase):
    np.save("unsigned.npy", np.uint8([1, 2]))
    np.save("large.npy", np.array([0, 200]))
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-3])
    Path("words.txt").write_text("width 1 2")
    Path("short.txt").write_text("1 2")
    with zipfile.ZipFile("other.zip", "w") as bundle:
        bundle.writestr("readme", "hello")
    ulna_command("run", "echo.tflite", *arguments.split()).assert_refused(phrase)


@pytest.mark.parametrize("option", ["--shape 1,2", "--threads 0", "--std 0", "--mean x", "--top 0", "-o a.npy"])
def test_a_wrong_option_is_a_usage_error(option):
    ulna_command("run", "echo.tflite", *option.split()).assert_refused(option.split()[0], status=2)


def test_summary(tmp_path):
    write_echo(tmp_path, Tensor("int8", (4, 5), 0.5, 2, name="x"))
    np.save("x.npy", np.arange(20, dtype=np.int8).reshape(4, 5))
    assert ulna_command("run", "echo.tflite", "x.npy").out == "x out  int8[4, 5]\n  min -1  max 8.5  mean 3.75\n"


def test_json_has_no_nan():
    np.save("a.npy", np.float32([[np.nan, np.inf, 1]]))
    assert values("a.npy", "b.npy")[0] == [None, None, 1]


def test_a_batch_has_classes_for_each_item(tmp_path):
    write_echo(tmp_path, Tensor("float32", (2, 3), name="x"))
    np.save("x.npy", np.float32([[1, 5, 5], [np.nan, -2, -1]]))
    (output,) = ulna_command("run", "echo.tflite", "x.npy", "--top", 2, "--json").json["outputs"]
    assert [[entry["index"] for entry in item] for item in output["classes"]] == [[1, 2], [2, 1]]


def test_output_keeps_names_and_stored_values():
    x = Tensor("int8", (2,), 0.5, 1)
    Path("m.tflite").write_bytes(write(Layer("ADD", [x, x], [Tensor("int8", (), 0.5, 0, name="file")])))
    assert ulna_command("run", "m.tflite", "b.npy", "-o", "out.npz").status == 0
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["file"], np.int8([4, -12]), strict=True)


def test_output_never_replaces_an_input():
    np.savez("in.npz", a=np.load("a.npy"), b=np.load("b.npy"))
    before = Path("in.npz").read_bytes()
    os.symlink("in.npz", "link.npz")
    for name in ("in.npz", "link.npz"):
        ulna_command("run", "echo.tflite", "in.npz", "-o", name).assert_refused("will not write over")
    assert Path("in.npz").read_bytes() == before


def test_a_failed_save_leaves_the_old_file(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    Path("out.npz").write_text("old")
    listing = sorted(os.listdir())
    monkeypatch.setattr(np, "save", full)
    ulna_command("run", "echo.tflite", "a.npy", "b.npy", "-o", "out.npz").assert_refused("out.npz: No space left")
    assert (Path("out.npz").read_text(), sorted(os.listdir())) == ("old", listing)


def test_names_stay_text(tmp_path):
    name = "\x1b[2J[red]\n\u202e"
    write_echo(tmp_path, Tensor("float32", (1, 3), name=name))
    assert ulna_command("run", "echo.tflite", "a.npy").out.startswith(r"\x1b[2J[red]\n\u202e out")
    Path("m.tflite").write_bytes(write(Layer(f"{name}Error: x", [Tensor("float32", (1,))], [Tensor("float32", (1,))])))
    message = ulna_command("run", "m.tflite").err
    assert "\x1b" not in message
    assert "\nError" not in message


@pytest.mark.parametrize(
    ("failure", "phrase", "status"),
    [(KeyboardInterrupt, "interrupted", 130), (MemoryError, "out of memory", 1), (KeyError, "fault in Ulna", 70)],
)
def test_no_traceback(monkeypatch, failure, phrase, status):
    def fail(*_):
        raise failure

    monkeypatch.setattr(ulna.Model, "run", fail)
    ulna_command("run", DIGITS, SEVEN).assert_refused(phrase, status=status)


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([sys.executable, "-m", "ulna", "run", DIGITS, SEVEN], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_a_long_wait_shows_only_on_a_terminal(monkeypatch):
    monkeypatch.setattr(terminal, "PATIENCE_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    screen, line = pty.openpty()
    with open(line, "w") as stream, contextlib.redirect_stderr(stream), terminal.waiting("Compiling [bold]"):
        seen = b""
        while b"Compiling [bold]" not in seen:
            seen += os.read(screen, 1000)
    os.close(screen)
    with contextlib.redirect_stderr(io.StringIO()) as piped, terminal.waiting("Compiling"):
        pass
    assert piped.getvalue() == ""


def test_bench():
    report = ulna_command("bench", DIGITS, "--runs", 7, "--threads", 1, "--backends", "reference", "--json").json
    assert (report["runs"], report["threads"], report["layers"]) == (7, 1, {"reference": 4})
    latency = report["latency_ms"]
    assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert report["load_ms"] > 0
    assert 2**23 < report["peak_memory_bytes"] < 2**36
    assert "of 1 runs" in ulna_command("bench", "echo.tflite", "b=b.npy", "--seconds", 0).out


def test_convert():
    assert ulna_command("convert", DIGITS, "digits.ulna").status == 0
    assert ulna_command("run", "digits.ulna", SEVEN, "--json").json == ulna_command("run", DIGITS, SEVEN, "--json").json
    ulna_command("convert", "digits.ulna", "digits.ulna").assert_refused("will not write over")
    ulna_command("convert", "digits.ulna", "echo.tflite").assert_refused(".ulna", status=2)


def test_a_parrot_is_a_macaw(real_models):
    photo, labels = real_models / "inputs/parrot.jpg", real_models / "inputs/imagenet_labels.txt"
    outcome = ulna_command("run", real_models / "mobilenet_v1_025_224_uint8.tflite", photo, "--labels", labels)
    assert outcome.out.splitlines()[1].endswith("macaw")
