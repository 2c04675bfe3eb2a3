"""`ulna export`: the object, its header, and what is refused."""

import ctypes
import platform
import re

import numpy as np
import pytest

import ulna
from support import ROOT
from support.c_programs import Machine, Subject
from support.cases import Case, activation
from support.cases.linear import convolution
from support.command_line import ulna_command
from support.tflite_files import Layer, Tensor, litert, write
from ulna.backends.cpu import targets
from ulna.graph import Attribution, Element, Graph, Quantization, Source, State, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.lowering.memory import aligned_bytes
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.indexing import Gather
from ulna.ops.movement import Concatenate, Transpose

EXAMPLES = ROOT / "examples"
DIGITS = EXAMPLES / "digits.tflite"
HERE = {"x86_64": "x86-64-v2", "aarch64": "armv8-a"}[platform.machine()]
OK, BAD_ARGUMENT, NOT_INITIALIZED, WRONG_PROCESSOR = 0, -1, -2, -3


def given(dtype, shape, name="x", quantization=None):
    return placeholder(Element(np.dtype(dtype), quantization).of_shape(shape), name)


def running_total():
    """Adds an entry of a table to a total that starts at 100."""
    index, before = given("int32", (1,), "index"), given("int32", (1,), "total")
    entry = Attribution(Source("pick", "GATHER")).of(apply(Gather(), constant(np.array([1, 20, 300], np.int32)), index))
    after = apply(Binary(Arithmetic.ADD), before, entry)
    return Graph([index], [after], ["total"], [State(before, after, np.array([100], np.int32))])


def defines(header):
    return dict(re.findall(r"^#define (\w+) (.*?)(?: /\*.*)?$", header.read_text(), re.MULTILINE))


@pytest.mark.parametrize("target", [HERE, "cortex-a7"])
def test_the_example(target, tmp_path):
    machine = Machine(target)
    outcome = ulna_command("export", DIGITS, "--target", target, "--name", "digits", "--output", tmp_path / "new")
    assert (outcome.status, outcome.out.split()) == (0, [str(tmp_path / "new" / f"digits.{end}") for end in "oh"])
    machine.build(tmp_path, (EXAMPLES / "classify.c").read_text(), "-Inew", "new/digits.o")
    assert machine.execute(tmp_path).stdout.startswith(b"7, with probability 0.9")


@pytest.mark.parametrize("target", ["x86-64-v3", "cortex-a7", "cortex-a72"])
def test_two_models_in_one_program_share_runs_between_threads(target, tmp_path):
    machine, subjects, cases, script = Machine(target), [], [], "i12311292"
    for name, dtype in (("one", "int8"), ("ulna", "float32")):
        cases.append(case := Case(name, [convolution(dtype, activation(dtype, (1, 24, 20, 16)), 24, (3, 3))]))
        _, header = ulna.export(case.model(), tmp_path, target=target, name=name, threads=3)
        assert defines(header)[f"{name.upper()}_THREADS"] == "3"
        subjects.append(Subject(name, [case.feed()] * (len(script) - 1), litert(case.model())(case.feed())))
    for case, subject, steps in zip(cases, subjects, machine.perform(tmp_path, subjects, script), strict=True):
        assert {status for status, _ in steps} == {OK}
        for _, outputs in steps[1:]:
            case.assert_matches(outputs, subject.outputs)


@pytest.mark.parametrize("target", [HERE, "cortex-a7"])
def test_state_lasts_until_init_and_survives_a_failure(target, tmp_path):
    machine = Machine(target)
    _, header = ulna.export(running_total(), tmp_path, target=target)
    feeds = [{"index": np.array([index], np.int32)} for index in (0, 0, 1, 3, 3, 2, 1)]
    (steps,) = machine.perform(tmp_path, [Subject("net", feeds, {"total": np.zeros(1, np.int32)})], "1i12121i1")
    assert [status for status, _ in steps] == [NOT_INITIALIZED, OK, OK, OK, 1, 1, OK, OK, OK]
    assert [outputs["total"].item() for status, outputs in steps if outputs and not status] == [101, 121, 421, 120]
    assert re.search(r"case 1: return \"GATHER 'pick': .*index", header.read_text())


def test_a_shared_library_checks_its_arguments_and_lets_the_arena_move(tmp_path):
    machine = Machine(HERE)
    _, header = ulna.export(running_total(), tmp_path, target=HERE)
    machine.tool(tmp_path, "gcc", "-shared", "-Wl,-z,text,-z,defs", "-nodefaultlibs", "net.o", "-lc", "-o", "net.so")
    library = ctypes.CDLL(str(tmp_path / "net.so"))
    arena, other = (aligned_bytes(int(defines(header)["NET_ARENA_BYTES"])) for _ in range(2))
    index, total = np.array([1], np.int32), np.zeros(1, np.int32)
    inputs, outputs, holes = ((ctypes.c_void_p * 1)(at) for at in (index.ctypes.data, total.ctypes.data, None))

    assert library.net_init(None) == library.net_init(arena[8:].ctypes) == BAD_ARGUMENT
    assert library.net_init(arena.ctypes) == OK
    for arguments in ((None, inputs, outputs), (arena.ctypes, None, outputs), (arena.ctypes, inputs, holes)):
        assert library.net_run(*arguments) == BAD_ARGUMENT
    assert library.net_run_shared(arena.ctypes, inputs, outputs, 0) == BAD_ARGUMENT
    assert (library.net_run(arena.ctypes, inputs, outputs), total.item()) == (OK, 120)
    other[:], arena[:] = arena, 0xFF
    # A pool with fewer workers than tasks makes the calls one after another.
    assert [library.net_run_shared(other.ctypes, inputs, outputs, 3) for _ in range(3)] == [OK] * 3
    assert total.item() == 140


@pytest.mark.parametrize("target", ["x86-64-v3", "cortex-a76", "cortex-a7"])
def test_only_entry_points_are_visible_and_nothing_is_writable(target, tmp_path):
    machine = Machine(target)
    ulna.export(running_total(), tmp_path, target=target)
    visible = machine.tool(tmp_path, "nm", "--extern-only", "--defined-only", "--format=just-symbols", "net.o")
    assert visible.split() == ["net_init", "net_run", "net_run_shared", "net_run_sized"]
    sections = re.findall(r"^(\.\S+) +[1-9]", machine.tool(tmp_path, "size", "-A", "net.o"), re.MULTILINE)
    assert [name for name in sections if re.match(r"\.t?(data|bss)", name)] == [".data.rel.ro"]


@pytest.mark.parametrize(
    ("target", "emulated_as"),
    [
        ("cortex-a76", "cortex-a53"),
        ("neoverse-v1", "cortex-a76"),
        ("cortex-a7", "cortex-a9"),
        ("x86-64-v2", "core2duo"),
        ("x86-64-v3", "Nehalem"),
        ("x86-64-v3-vnni", "max"),
        ("x86-64-v4", "max"),
    ],
)
def test_a_lesser_processor_is_a_status_and_no_illegal_instruction(target, emulated_as, tmp_path):
    machine = Machine(target, emulated_as)
    ulna.export(running_total(), tmp_path, target=target)
    subject = Subject("net", [{"index": np.zeros(1, np.int32)}], {"total": np.zeros(1, np.int32)})
    (steps,) = machine.perform(tmp_path, [subject], "i1")
    assert [status for status, _ in steps] == [WRONG_PROCESSOR, NOT_INITIALIZED]


def test_32_bit_arm_brings_its_own_64_bit_arithmetic_and_keeps_subnormal_halves(tmp_path):
    machine, random = Machine("cortex-a7"), np.random.default_rng(0)
    bits = random.integers(0, 2**64, 256, np.uint64) >> random.integers(0, 64, 256, np.uint64)
    bits[:4] = 2**60 + 2**36 + 1, 2**60 + 2**36, 2**64 - 1, 2**63  # Rounding the first twice would round it down.
    signed = bits.view(np.int64) * random.choice([-1, 1], 256)
    feed = {"s": signed, "u": bits, "d": signed / 3, "f": (signed / 3).astype(np.float32)}
    feed |= {"by": random.integers(1, 2**40, 256) * random.choice([-1, 1], 256), "unsigned by": bits[::-1] | 1}
    feed["h"] = np.arange(1, 1025, 4, dtype=np.uint16).view(np.float16)
    values = {name: given(array.dtype, array.shape, name) for name, array in feed.items()}
    results, want = {}, {}
    for name, dtype in [*((n, t) for n in "su" for t in "fd"), *((n, t) for n in "df" for t in "qQ"), ("h", "f")]:
        results[name + dtype] = apply(Cast(Element(np.dtype(dtype))), values[name])
        want[name + dtype] = (np.maximum(feed[name], 0) if dtype == "Q" else feed[name]).astype(dtype)
    for name, divisor in (("s", "by"), ("u", "unsigned by")):
        for function, oracle in ((Arithmetic.FLOOR_DIVIDE, np.floor_divide), (Arithmetic.REMAINDER, np.fmod)):
            results[f"{name} {function}"] = apply(Binary(function), values[name], values[divisor])
            want[f"{name} {function}"] = oracle(feed[name], feed[divisor])

    ulna.export(Graph([*values.values()], [*results.values()], [*results]), tmp_path, target="cortex-a7")
    assert "__" not in machine.tool(tmp_path, "nm", "--undefined-only", "net.o")
    ((_, (status, got)),) = machine.perform(tmp_path, [Subject("net", [feed], want)], "i1")
    assert status == OK
    np.testing.assert_equal(got, want)


def test_the_header_describes_tensors_and_keeps_their_names_as_text(tmp_path):
    machine, hostile = Machine(HERE), '*/ "\\\n#error ??/ é\x017\\'
    x = given("int8", (2, 3), hostile, Quantization(0.1, -3))
    y = given("int8", (2,), "y", Quantization([0.5, 2.0], [0, 1], axis=0))
    flag = constant(np.array(True))
    ulna.export(Graph([x, y], [x, flag, x], ["same", "flag", "same"]), tmp_path, target=HERE)
    source = """
        #include <stdio.h>
        #include "net.h"
        int main(void) {
            int shape[NET_INPUT0_RANK] = NET_INPUT0_SHAPE, zero_points[] = NET_INPUT1_ZERO_POINTS;
            float scales[] = NET_INPUT1_SCALES;
            printf("%s|%d %d|%s|%d %d|", NET_INPUT0_NAME, shape[0], shape[1], NET_INPUT0_TYPE,
                   NET_INPUT0_SCALE == 0.1f, -NET_INPUT0_ZERO_POINT);
            printf("%g %d %d|", scales[1], zero_points[1], NET_INPUT1_QUANTIZED_AXIS);
            printf("%d %d %d %s|", NET_OUTPUT_COUNT, NET_OUTPUT1_RANK, (int)sizeof(net_output1_t), NET_OUTPUT2_NAME);
            return fputs(net_status_text(NET_OK), stdout) < 0;
        }
    """
    machine.build(tmp_path, source, "net.o")
    assert machine.execute(tmp_path).stdout.decode() == f"{hostile}|2 3|int8|1 3|2 1 0|3 0 1 same|success"


@pytest.mark.parametrize("target", ["native", *targets.NAMED])
def test_every_target_is_one_that_llvm_knows(target, tmp_path, capfd):
    code, _ = ulna.export(running_total(), tmp_path, target=target)
    machine = {"x86_64": 62, "aarch64": 183, "armv7": 40}[targets.NAMED.get(target, targets.host()).architecture]
    assert (code.read_bytes()[:4], code.read_bytes()[18], capfd.readouterr().err) == (b"\x7fELF", machine, "")


def test_sizes_that_vary_need_a_shape(tmp_path):
    x = given("float32", (symbol("n"), 3))
    ulna.save(Graph([x], [apply(Binary(Arithmetic.ADD), x, x)], ["y"]), model := tmp_path / "model.ulna")
    ulna_command("export", model, "-o", tmp_path).assert_refused("--shape", "'x' float32[n, 3]")
    assert ulna_command("export", model, "-o", tmp_path, "--shape", "x=5,3").status == 0
    assert defines(tmp_path / "net.h")["NET_OUTPUT0_SHAPE"] == "{5, 3}"


def test_every_layer_in_the_way_is_listed(tmp_path):
    x = given("complex64", (4,))
    first, second = (Attribution(Source(name, "TRANSPOSE")).of(apply(Transpose((0,)), x)) for name in ("one", "two"))
    joined = Attribution(Source("join", "CONCATENATION")).of(apply(Concatenate(0), first, second))
    with pytest.raises(ulna.UnsupportedError, match=r"(?s)cannot be exported.*CONCATENATION 'join'.*no complex"):
        ulna.export(Graph([x], [joined], ["a"]), tmp_path)

    tensors = [Tensor("float32", (2,), name=name) for name in "abc"]
    model = write(Layer("Mystery", tensors[:1], tensors[1:2]), Layer("Riddle", tensors[1:2], tensors[2:]))
    with pytest.raises(ulna.UnsupportedError, match=r"(?s)2 layer.*Mystery.*Riddle"):
        ulna.export(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_32_bit_target_refuses_what_it_cannot_address(tmp_path):
    x = given("float32", (2**15, 2**14 + 1))
    with pytest.raises(ulna.UnsupportedError, match="more than cortex-a7 addresses"):
        ulna.export(Graph([x], [x]), tmp_path, target="cortex-a7")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        *((["--name", name], "must be a letter") for name in ("", "1st", "a-b", "../net", "é", "net\n", "_net")),
        (["--target", "z80"], "cortex-a53"),
        (["--threads", "1000"], "at most 256"),
        (["--output", DIGITS], "not a folder"),
    ],
)
def test_bad_options(arguments, phrase, tmp_path):
    ulna_command("export", DIGITS, "--output", tmp_path, *arguments).assert_refused(phrase)
    assert not list(tmp_path.iterdir())


def test_a_failure_leaves_earlier_files_alone(tmp_path):
    (tmp_path / "net.o").write_bytes(DIGITS.read_bytes())
    ulna_command("export", tmp_path / "net.o", "-o", tmp_path).assert_refused("will not write over")
    (tmp_path / "net.h").mkdir()
    ulna_command("export", DIGITS, "-o", tmp_path).assert_refused("not a regular file")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.h", "net.o"]
    assert (tmp_path / "net.o").read_bytes() == DIGITS.read_bytes()


def test_the_list_of_targets():
    listed = {target["name"]: target for target in ulna_command("targets", "--json").json["targets"]}
    assert listed["native"]["runs_here"] and listed[HERE]["runs_here"] and not listed["cortex-a7"]["runs_here"]
    assert ["dotprod" in listed[name]["features"] for name in ("cortex-a53", "cortex-a76")] == [False, True]
    assert re.search(r"neoverse-v1 +aarch64 .* i8mm", ulna_command("targets").out)
