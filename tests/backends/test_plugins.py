"""Backends in other packages: the example, broken ones, and the test kit."""

import re
import subprocess
import sys
import textwrap
import tomllib

import numpy as np
import pytest
from click.testing import CliRunner

import ulna
from support import ROOT
from ulna import builder as nn
from ulna.backends.cpu.backend import CpuBackend
from ulna.plugin import Backend, Support, testing
from ulna.plugin.testing.__main__ import main

EXAMPLES = ROOT / "examples"
X = np.float32([[1, -2]])


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package's metadata in a folder on the path, as an installer would."""
    monkeypatch.syspath_prepend(EXAMPLES / "plugin")

    def install(package, name, target, source=None):
        (folder := tmp_path / package / f"{package}-1.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[ulna.backends]\n{name} = {target}\n")
        if source is not None:
            (folder.parent / f"{package}.py").write_text(source)
        monkeypatch.syspath_prepend(folder.parent)

    yield install
    sys.modules.pop("faulty", None)


@pytest.fixture
def example(install):
    project = tomllib.loads((EXAMPLES / "plugin/pyproject.toml").read_text())["project"]
    install("ulna_example_backend", *project["entry-points"]["ulna.backends"].popitem())


def faulty(body):
    head = "import numpy as np\nfrom ulna_example_backend import ExampleBackend\nclass Faulty(ExampleBackend):\n"
    return head + textwrap.indent(body, "    ")


def network(batch=1):
    return nn.graph(nn.exp(nn.relu(nn.dense(nn.input("x", [batch, 2]), [[1, 1], [3, 1]], [0, 1]))))


def assert_right(model, batch=1):
    np.testing.assert_allclose(model.run(X.repeat(batch, 0))["output"], np.exp([[0, 2]] * batch), 1e-6)


def test_the_example_shares_a_model(example):
    model = ulna.load(network(), backends=["example", "cpu"])
    assert [(entry.backend, entry.declined) for entry in model.placement] == [
        ("example", ()),
        ("example", ()),
        ("cpu", (("example", "there is no kernel for Unary"),)),
    ]
    assert_right(model)


def test_a_plugin_is_compiled_for_each_size(example):
    model = ulna.load(network("batch"), backends=["example", "reference"])
    assert model.placement[0].backend == "example"
    for batch in (3, 0, 1):
        np.testing.assert_allclose(model.run(X.repeat(batch, 0))["output"], np.exp([[0, 2]]).repeat(batch, 0), 1e-6)


def test_a_plugin_is_asked_again_on_every_load(example, tmp_path, monkeypatch):
    ulna.save(network(), path := tmp_path / "network.ulna")
    assert ulna.load(path, backends=["example", "reference"]).placement[0].backend == "example"
    monkeypatch.setattr("ulna_example_backend.KERNELS", {})
    assert ulna.load(path, backends=["example", "reference"]).placement[0].backend == "reference"


def test_the_other_backends_stay_cached_beside_a_plugin(example, tmp_path, monkeypatch):
    from ulna_example_backend import ExampleBackend

    def counted(kind, method):
        original = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *given: calls.append(kind) or original(*given))

    def load():
        calls.clear()
        assert_right(model := ulna.load(path, backends=["example", "cpu"]))
        return [entry.backend for entry in model.placement], calls

    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    ulna.save(network(), path := tmp_path / "network.ulna")
    calls, shared = [], ["example", "example", "cpu"]
    counted(ExampleBackend, "compile")
    counted(CpuBackend, "plan")
    assert load() == (shared, [ExampleBackend, CpuBackend])
    assert load() == (shared, [ExampleBackend])
    with monkeypatch.context() as patch:  # The same answers, but its device has gone.
        patch.setattr(ExampleBackend, "compile", lambda *_: 1 / 0)
        assert load() == (["cpu"] * 3, [CpuBackend])
    assert load() == (shared, [ExampleBackend])


def test_an_unknown_name_lists_plugins_too(example):
    with pytest.raises(ulna.Error, match=r"no backend 'exmple'.*reference, example"):
        ulna.load(network(), backends=["exmple"])


def test_built_in_names_search_for_no_plugin():
    program = f"import sys, ulna; ulna.load({str(EXAMPLES / 'digits.tflite')!r}, backends=['reference']); "
    program += "assert not [name for name in sys.modules if name.startswith('ulna') and 'plugin' in name]"
    subprocess.run([sys.executable, "-c", program], check=True)


FAULTS = {
    "import": ("import a_missing_driver", "failed to load: ModuleNotFoundError: No module named 'a_missing_driver'"),
    "syntax": ("def", "failed to load: SyntaxError"),
    "exit": ("raise SystemExit(3)", "failed to load: SystemExit"),
    "class": ("Faulty = 3", "not a subclass of ulna.plugin.Backend"),
    "version": (faulty("interface_version = 2"), "has interface_version 2, but this Ulna runs version 1"),
    "start": (faulty("def __init__(self, options): raise OSError('no card')"), "failed to start: OSError: no card"),
    "supports": (faulty("def supports(self, node): 1 / 0"), "failed in supports: ZeroDivisionError"),
    "answer": (faulty("def supports(self, node): return True"), "gave a bool from supports"),
    "compile": (faulty("def compile(self, graph): {}[1]"), "failed in compile: KeyError"),
    "program": (faulty("def compile(self, graph): pass"), "gave a NoneType from compile"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_plugin_is_reported_and_stops_nothing(fault, install, example, caplog):
    source, reason = FAULTS[fault]
    install("faulty", "faulty", "faulty:Faulty", source)
    assert_right(ulna.load(network(), backends=["example", "reference"]))
    assert not caplog.records

    model = ulna.load(network(), backends=["faulty", "reference"])
    assert_right(model)
    assert all(entry.backend == "reference" and reason in entry.declined[0][1] for entry in model.placement)
    assert [(record.levelname, reason in record.message) for record in caplog.records] == [("WARNING", True)]

    with pytest.raises(ulna.UnsupportedError, match="the plug-in 'faulty'") as raised:
        ulna.load(nn.graph(nn.relu(nn.input("x", [2]))), backends=["faulty"])
    assert reason in str(raised.value)
    outcome = testing.check("faulty", "Dense/biased/float32")
    assert outcome.status == "failed" and reason in outcome.reason


def test_failing_to_compile_for_a_new_size_stops_nothing(install, caplog):
    install("faulty", "faulty", "faulty:Faulty", FAULTS["compile"][0])
    model = ulna.load(network("batch"), backends=["faulty", "reference"])
    assert_right(model, 3)
    assert_right(model, 2)
    assert caplog.text.count("failed in compile") == 1


def test_two_packages_with_one_name(install, example):
    install("rival", "example", "rival:Backend")
    with pytest.raises(ulna.Error, match=r"several packages .*rival:Backend, ulna_example_backend"):
        ulna.load(network(), backends=["example", "reference"])


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("[np.zeros((1, 2))]", "gave [float64[1, 2]] from a run, not the list [float32[1, 2]]"),
        ("[np.zeros(1, 'f4')]", "gave [float32[1]]"),
        ("[]", "gave []"),
        ("[None]", "gave [a NoneType]"),
        ("inputs[0]", "gave float32[1, 2] from"),
        ("inputs[0].fill(0)", "failed in a run: ValueError"),
    ],
)
def test_wrong_results_reach_no_other_backend(program, reason, install):
    install("faulty", "faulty", "faulty:Faulty", faulty(f"def compile(self, graph): return lambda inputs: {program}"))
    with pytest.raises(ulna.Error, match="the plug-in 'faulty'") as raised:
        ulna.load(network(), backends=["faulty", "reference"]).run(X)
    assert reason in str(raised.value)


class Evaluating(Backend):
    """Takes everything, so that each case meets the adapter."""

    interface_version = 1

    def supports(self, node):
        return Support()

    def compile(self, graph):
        def run(inputs):
            arrays = dict(zip(graph.inputs, inputs, strict=True))
            for node in graph.nodes:
                results = node.evaluate([value and arrays.get(value, value.data) for value in node.inputs])
                arrays.update(zip(node.outputs, results, strict=True))
            return [self.changed(arrays[value]) for value in graph.outputs]

        return run

    def changed(self, array):
        return array


def test_a_right_backend_passes_every_case():
    outcomes = {case: testing.check(Evaluating, case) for case in testing.CASES}
    assert {case: outcome for case, outcome in outcomes.items() if outcome.status != "passed"} == {}


def test_the_kit_finds_a_result_that_is_one_step_off():
    class Off(Evaluating):
        def changed(self, array):
            return array ^ 1 if array.dtype.kind == "i" else array * np.float32(1.001)

    assert "elements of output 0 differ" in testing.check(Off, "Dense/biased/int8").reason
    assert testing.check(Off, "Dense/biased/int8", steps=1).status == "passed"
    assert testing.check(Off, "Dense/biased/float32", steps=1).status == "failed"
    assert testing.check(Off, "Clamp/bounded/int32", steps=1).status == "failed"


def test_the_kit_takes_a_built_in_backend():
    assert testing.check("cpu", "Convolution/strided/int8") == testing.Outcome("passed")


@pytest.mark.whole_table
def test_cpu_fails_no_case():
    outcomes = {case: testing.check("cpu", case) for case in testing.CASES}
    assert {case: outcome for case, outcome in outcomes.items() if outcome.status == "failed"} == {}
    assert sum(outcome.status == "passed" for outcome in outcomes.values()) > 0.9 * len(outcomes)


def test_the_kits_command(example, caplog):
    caplog.set_level("WARNING", "ulna")  # Restores the level that the command sets.
    result = CliRunner().invoke(main, ["example", "--only", "Dense/*", "-v"])
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "2 passed, 8 declined, 0 failed")
    assert "declined Dense/biased/int8  only float32 has kernels" in result.output
    assert CliRunner().invoke(main, ["example", "--only", "Pool/*"]).exit_code == 1
    assert "there is no backend 'absent'" in CliRunner().invoke(main, ["absent"]).output


def test_the_pages_backend_passes_the_kit():
    page, names = (EXAMPLES.parent / "docs/backends.md").read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert testing.check(names["Clipper"], "Clamp/bounded/float32").status == "passed"
    names["test_operator"]("Clamp/bounded/int8")
