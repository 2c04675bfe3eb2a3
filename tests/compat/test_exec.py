"""`ulna.compat.install` and `ulna exec`. They change a process for good, so each test starts one."""

import json
import subprocess
import sys

import pytest

from support import ROOT
from support.command_line import ulna_command


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)


def test_install_replaces_the_engines_and_nothing_else():
    done = python(
        "-c",
        """if True:
        import importlib.util, ai_edge_litert.interpreter as real, ulna.compat
        assert not importlib.util.find_spec("pyarmnn") and real.Interpreter.__module__ == real.__name__
        ulna.compat.install()
        ulna.compat.install()
        import onnxruntime, pyarmnn, tflite_runtime.interpreter
        from ai_edge_litert import interpreter, schema_py_generated
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail
        assert onnxruntime.capi.onnxruntime_pybind11_state.Fail is Fail and importlib.util.find_spec("onnxruntime")
        for each in interpreter.Interpreter, tflite_runtime.interpreter.Interpreter, pyarmnn.IRuntime, Fail:
            print(each.__module__.split(".")[:3])
        """,
    )
    expected = [["ulna", "compat", name] for name in ("tflite", "tflite", "pyarmnn", "onnxruntime")]
    assert done.stdout.splitlines() == list(map(str, expected)), done.stderr


def test_onnx_runtimes_tools_stay_importable():
    done = python(
        "-c",
        """if True:
        import ulna.compat
        ulna.compat.install()
        import onnxruntime.quantization, onnxruntime.tools.onnx_model_utils, onnxruntime.transformers.float16
        from onnxruntime.capi._pybind_state import InferenceSession, quantize_matmul_4bits
        from ai_edge_litert.compiled_model import CompiledModel
        for each in InferenceSession, onnxruntime.quantization.quant_utils.InferenceSession, CompiledModel:
            print(each.__module__.split(".")[0])
        """,
    )
    assert done.stdout.split() == ["ulna"] * 3, done.stderr


@pytest.mark.parametrize("ending", ["sys.exit(7)", "open('no such file')"])
def test_a_program_runs_as_under_python(ending, tmp_path):
    (tmp_path / "neighbour.py").write_text("")
    (script := tmp_path / "main.py").write_text(f"import sys, neighbour\nprint(__name__, sys.argv)\n{ending}\n")
    plain, ours = (python(*prefix, script, "-m", "--help") for prefix in ((), ("-m", "ulna", "exec")))
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)


def test_a_missing_program_is_named():
    ulna_command("exec", "no such script.py").assert_refused("no such script.py")


def test_a_published_application_gives_the_same_answers(tmp_path):
    """Magika ships an ONNX model that tells the type of a file, and runs it on ONNX Runtime."""
    (script := tmp_path / "identify.py").write_text(
        "import json, sys, magika\n"
        "results = magika.Magika().identify_paths(sys.argv[1:])\n"
        "engines = {'ulna.backends.cpu', 'onnxruntime.capi._ld_preload'} & set(sys.modules)\n"
        "print(json.dumps([[each.dl.label for each in results], [each.score for each in results], list(engines)]))\n"
    )
    files = [ROOT / "LICENSE", ROOT / "pyproject.toml", ROOT / "examples/seven.png", __file__]
    real, ours = (json.loads(python(*prefix, script, *files).stdout) for prefix in ((), ("-m", "ulna", "exec")))
    assert ours[0] == real[0]
    assert ours[0][1:] == ["toml", "png", "python"]
    assert ours[1] == pytest.approx(real[1], abs=1e-4)
    assert (ours[2], real[2]) == (["ulna.backends.cpu"], ["onnxruntime.capi._ld_preload"])
