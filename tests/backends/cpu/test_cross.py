"""The operator table, exported for other processors and run under emulation, against LiteRT's reference kernels.

A sample runs by default, and all of it with `--whole-table`.
"""

import re

import pytest

import ulna
from support.c_programs import Machine, Subject
from support.cases import Case, activation, all_cases
from support.cases.linear import convolution
from support.tflite_files import litert

TARGETS = ("cortex-a53", "cortex-a76", "neoverse-v1", "cortex-a7", "x86-64-v2")
PARTS = 4
SAMPLED_CASES = 6
LIBRARY_FUNCTIONS = re.compile(r"getauxval|sched_yield|mem(cpy|set|move)|(floor|ceil|trunc|nearbyint|fmod|fma)f?")
CANNOT_BE_EXPORTED = re.compile(r".*\((.* needs a run to be translated|there is no kernel for|there are no complex).*")


def check(cases, target, folder):
    """Links the cases into one program. The second run shows whether state is carried, and nothing else is."""
    machine, subjects, expected = Machine(target), {}, []
    for number, case in enumerate(cases):
        data, feed = case.model(), case.feed()
        try:
            ulna.export(data, folder, target=target, name=f"case{number}", threads=2)
        except ulna.UnsupportedError as error:
            assert all(map(CANNOT_BE_EXPORTED.fullmatch, str(error).splitlines()[1:])), f"{case.name}: {error}"
            continue
        except ulna.InputError as error:
            assert "max_count" in str(error), f"{case.name}: {error}"
            ulna.export(data, folder, target=target, name=f"case{number}", threads=2, max_count=40)
        oracle = litert(data)
        expected.append([oracle(feed), oracle(feed)])
        subjects[f"case{number}"] = case, Subject(f"case{number}", [feed, feed], expected[-1][0])
    assert len(subjects) > len(cases) // 2

    needed = machine.tool(folder, "nm", "--undefined-only", "--format=just-symbols", *(f"{n}.o" for n in subjects))
    assert {name for name in needed.split() if not LIBRARY_FUNCTIONS.fullmatch(name)} <= {"_GLOBAL_OFFSET_TABLE_"}
    outcomes = machine.perform(folder, [subject for _, subject in subjects.values()], "i12")
    failures = []
    for (case, _), steps, wanted in zip(subjects.values(), outcomes, expected, strict=True):
        try:
            assert [status for status, _ in steps] == [0, 0, 0]
            for (_, outputs), want in zip(steps[1:], wanted, strict=True):
                case.assert_matches(outputs, want)
        except AssertionError as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)


def native_cases():
    return [case for case in all_cases() if not case.falls_back]


def test_the_table_on_newer_x86(newer_processor, thorough):
    for case in native_cases()[:: 3 if thorough else 60]:
        data, feed = case.model(), case.feed()
        case.assert_matches(ulna.load(data, threads=2).run(feed), litert(data)(feed))


@pytest.mark.parametrize("target", TARGETS)
def test_a_sample_of_the_table(target, tmp_path):
    cases = native_cases()
    check(cases[TARGETS.index(target) :: len(cases) // SAMPLED_CASES], target, tmp_path)


@pytest.mark.whole_table
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("target", TARGETS)
def test_the_whole_table(target, part, tmp_path):
    check(native_cases()[part::PARTS], target, tmp_path)


@pytest.mark.parametrize(
    ("target", "instructions"), [("cortex-a53", set()), ("cortex-a76", {"sdot"}), ("neoverse-v1", {"smmla"})]
)
def test_convolutions_use_the_dot_product_that_the_core_has(target, instructions, tmp_path):
    cases = [
        Case(dtype, [convolution(dtype, activation(dtype, (2, 11, 13, 7), offset=37), 21, (3, 3), (2, 1))])
        for dtype in ("int8", "uint8")
    ]
    check(cases, target, tmp_path)
    for name in ("case0.o", "case1.o"):
        listing = Machine(target).tool(tmp_path, "objdump", "--disassemble", name)
        assert set(re.findall(r"\b(sdot|smmla)\b", listing)) == instructions
