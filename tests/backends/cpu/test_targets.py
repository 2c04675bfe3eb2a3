"""Naming a processor, detecting the host's, and never running code that it cannot."""

import numpy as np
import pytest

import ulna
from support import ROOT
from ulna import system
from ulna.backends import Options
from ulna.backends.cpu import llvm, selection, self_check, targets
from ulna.backends.cpu.backend import CpuBackend
from ulna.backends.cpu.recipes.portable import Dot

DIGITS = ROOT / "examples" / "digits.tflite"
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PLAINEST = {"x86_64": "x86-64-v2", "aarch64": "armv8-a"}[targets.host().architecture]


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """Makes the host look like another processor. No code may be run for it."""

    def become(triple, core="", features=(), capabilities=(0, 0)):
        monkeypatch.setattr(llvm, "host", lambda: (triple, core, frozenset(features)))
        monkeypatch.setattr(system, "hardware_capabilities", lambda: capabilities)
        monkeypatch.setattr(targets, "host", targets.host.__wrapped__)
        return targets.host()

    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path))
    selection._trusted.cache_clear()
    yield become
    selection._trusted.cache_clear()


@pytest.mark.parametrize(
    ("core", "capabilities", "like"),
    [
        ("cortex-a72", (0x887, 0), "cortex-a72"),
        ("cortex-a76", (0x119FFF, 0), "cortex-a76"),
        ("cortex-a78ae", (0x119FFF, 0), "cortex-a78ae"),
        ("neoverse-v1", (0xDFFFFFFF, 0x1F201), "neoverse-v1"),
        ("cortex-a76", (0x887, 0), "armv8-a"),
        ("unheard-of", (0x887, 0), "armv8-a"),
    ],
)
def test_arm_features_come_from_the_kernel(pretend, core, capabilities, like):
    assert pretend(ARM, core, capabilities=capabilities).machine == targets.named(like).machine


@pytest.mark.parametrize(
    ("features", "like"),
    [
        (targets.named("x86-64-v4-vnni").features | {"amx-tile"}, "x86-64-v4-vnni"),
        (targets.named("x86-64-v3-vnni").features, "x86-64-v3-vnni"),
        (targets.named("x86-64-v4-vnni").features - {"avx512bw"}, "x86-64-v3"),
        (targets.named("x86-64-v3-vnni").features - {"fma"}, "x86-64-v2"),
    ],
)
def test_x86_features_come_in_whole_levels(pretend, features, like):
    assert pretend(X86, features=features).machine == targets.named(like).machine


@pytest.mark.parametrize(
    ("host", "target", "message"),
    [
        (["ssse3"], "native", "needs SSE4.2"),
        (targets.named("x86-64-v3").features, "x86-64-v4", "lacks avx512bw"),
        (targets.named("x86-64-v3").features, "cortex-a53", "it is aarch64, and this machine is x86_64"),
        (targets.named("x86-64-v3").features, "cortex-a5000", "no target 'cortex-a5000'.*cortex-a53"),
        (targets.named("x86-64-v3").features, 53, "must be the name of a processor"),
    ],
)
def test_a_target_that_cannot_run_is_an_error(pretend, host, target, message):
    pretend(X86, features=host)
    with pytest.raises(ulna.Error, match=message):
        ulna.load(DIGITS, target=target)


def test_a_failed_self_check_gives_the_next_best_and_is_remembered(pretend, monkeypatch):
    pretend(X86, features=targets.named("x86-64-v4-vnni").features)
    checked = []

    def passes(candidate):
        checked.append(candidate)
        return "avx512vnni" not in candidate.features

    monkeypatch.setattr(self_check, "passes", passes)
    for _ in range(2):
        selection._trusted.cache_clear()
        assert selection.runnable("native").machine == targets.named("x86-64-v4").machine
    assert len(checked) == 2
    with pytest.raises(ulna.UnsupportedError, match="wrong results"):
        selection.runnable("x86-64-v4-vnni")


def test_the_self_check_tells_right_from_wrong(monkeypatch):
    assert self_check.passes(targets.host())
    assert self_check.passes(targets.named(PLAINEST))
    monkeypatch.setattr(Dot, "accumulate", lambda self, sums, inputs, weights: sums - inputs * weights)
    assert not self_check.passes(targets.named(PLAINEST))


def test_a_named_target_gives_the_same_results_from_other_code():
    assert CpuBackend(Options(target=PLAINEST)).target is targets.named(PLAINEST)
    assert len({repr(Options()), repr(Options(target=PLAINEST)), repr(Options(float16=True))}) == 3
    native, plain = ulna.load(DIGITS), ulna.load(DIGITS, target=PLAINEST)
    (spec,) = native.inputs
    x = spec.quantize(np.random.default_rng(0).random(spec.shape))
    np.testing.assert_equal(plain.run(x), native.run(x))


TEMPTATIONS = """
define <16 x i8> @three_way_xor(<16 x i8> %a, <16 x i8> %b, <16 x i8> %c) nounwind {
  %ab = xor <16 x i8> %a, %b
  %abc = xor <16 x i8> %ab, %c
  ret <16 x i8> %abc
}
define <8 x i8> @quotients(<8 x i8> %a, <8 x i8> %b) nounwind {
  %q = sdiv <8 x i8> %a, %b
  ret <8 x i8> %q
}
"""


@pytest.mark.parametrize(
    "target", [t for t in targets.NAMED.values() if t.architecture == "aarch64"], ids=lambda t: t.name
)
def test_a_core_brings_no_instruction_that_its_features_lack(target):
    """Given a core's name, LLVM would use SHA-3's `eor3` and SVE's `sdiv` here."""
    assert not {"eor3", "ptrue"} & set(llvm.assembly(TEMPTATIONS, *target.machine).split())


def test_code_is_still_scheduled_for_its_core():
    triple, _, features = targets.named("cortex-a55").machine
    assert len({llvm.assembly(TEMPTATIONS, triple, cpu, features) for cpu in ("cortex-a55", "cortex-a76")}) == 2
