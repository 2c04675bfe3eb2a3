"""The cycles that a core would spend on a program: qemu finds the instructions, and llvm-mca plays samples of them."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

MARK = 0x3A2C71
"""A program passes this to `getsid` before, between and after two equal runs."""
BURST_LENGTH = 1500
"""Long enough that filling and draining the pipeline add only a few percent."""


@dataclass(frozen=True)
class Pipeline:
    architecture: str
    emulated_as: str
    """For qemu, which needs only the extensions to be right."""
    model: str
    """llvm-mca's nearest."""


@dataclass(frozen=True)
class Burst:
    address: int
    instructions: list
    cycles: int


@dataclass(frozen=True)
class Simulation:
    executed: int
    bursts: list

    @property
    def cycles(self):
        played = sum(len(burst.instructions) for burst in self.bursts)
        return self.executed * sum(burst.cycles for burst in self.bursts) / played


def output_of(*command, **options):
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def simulate(command, pipeline, scratch, *, bursts=400, root="/", environment=None, llvm="19"):
    """Run a program of the pipeline's architecture, which looks for files under `root` first."""
    qemu, record, plugin = f"qemu-{pipeline.architecture}", scratch / "bursts.txt", scratch / "bursts.so"
    release = int(re.search(r"version (\d+)", output_of(qemu, "--version"))[1])
    macros = {"MARK": MARK, "BURSTS": bursts, "BURST_LENGTH": BURST_LENGTH, "RECORD": f'"{record}"'}
    macros["INTERFACE"] = 1 if release < 9 else 2
    definitions = (f"-D{name}={value}" for name, value in macros.items())
    output_of("gcc", "-O2", "-shared", "-fPIC", *definitions, Path(__file__).with_name("bursts.c"), "-o", plugin)
    output_of(qemu, "-cpu", pipeline.emulated_as, "-L", root, "-plugin", plugin, *command, env=environment)

    heading, *parts = record.read_text().split("burst ")
    addresses, encodings = zip(*((int(lines[0]), lines[1:]) for lines in map(str.splitlines, parts)), strict=True)
    texts = disassemble({encoding for burst in encodings for encoding in burst}, pipeline, llvm)
    listings = [[texts[encoding] for encoding in burst] for burst in encodings]
    played = zip(addresses, listings, play(listings, pipeline, llvm), strict=True)
    return Simulation(int(heading.split()[1]), [Burst(*burst) for burst in played])


def machine_options(pipeline):
    return ["-mattr=+all"] if pipeline.architecture == "aarch64" else []


def disassemble(encodings, pipeline, llvm):
    """The text of each instruction. llvm-mca charges 100 cycles for a call, so calls and returns become `nop`."""
    encodings = list(encodings)
    command = f"llvm-mc-{llvm}", "--disassemble", f"-triple={pipeline.architecture}", *machine_options(pipeline)
    lines = re.findall(r"^\t([a-z].*?)\s*(?://.*|# .*)?$", output_of(*command, input="\n".join(encodings)), re.M)
    lines = [re.sub(r"^(blr?|callq|retq?)\b.*", "nop", line) for line in lines]
    return dict(zip(encodings, lines, strict=True))


def play(listings, pipeline, llvm):
    """The cycles of each list of instructions, from an empty pipeline."""
    regions = "".join("\n".join(["# LLVM-MCA-BEGIN", *listing, "# LLVM-MCA-END\n"]) for listing in listings)
    command = f"llvm-mca-{llvm}", f"-mtriple={pipeline.architecture}", f"-mcpu={pipeline.model}", "-iterations=1"
    options = "-all-views=false", "-summary-view", "-skip-unsupported-instructions=any", *machine_options(pipeline)
    return map(int, re.findall(r"Total Cycles:\s+(\d+)", output_of(*command, *options, input=regions)))
