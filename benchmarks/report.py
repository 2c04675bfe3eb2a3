"""The results of a comparison, as a Markdown table and as an SVG chart."""

import html
import math
import platform
import re
import statistics
import subprocess
from dataclasses import dataclass
from importlib.metadata import version

from ulna import system
from ulna.backends.opencl import devices

DISTRIBUTIONS = {"LiteRT": "ai-edge-litert", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
COLOURS = ["#2a6fbb", "#e08a1e", "#3c9d6b", "#9a5fb5"]


@dataclass
class Row:
    model: str
    threads: int
    milliseconds: dict
    ours: tuple
    """Which of the engines are Ulna. The first is compared with the peers."""

    @property
    def speed_up(self):
        """Over the fastest peer; None if either side did not run."""
        peers = [time for name, time in self.milliseconds.items() if name not in self.ours]
        own = self.milliseconds.get(self.ours[0])
        return min(peers) / own if peers and own else None


def hardware():
    listing = subprocess.run(["lscpu"], env={"LC_ALL": "C"}, capture_output=True, text=True, check=True).stdout
    processors = " and ".join(re.findall(r"^\s*Model name:\s*(.+)", listing, re.MULTILINE))
    return f"{processors} ({platform.machine()}), {system.usable_cores()} usable core(s)"


def opencl_device():
    device = devices.choose(None)
    text = f"opencl ran on {device.name} ({device.platform} {device.driver}), whatever the thread count"
    if device.kind != "CPU":
        return f"{text}."
    return f"{text}. That is a CPU device, as PoCL is: its times say nothing about a GPU."


def markdown(rows, notes=()):
    peers = [name for name in DISTRIBUTIONS if any(name in row.milliseconds for row in rows)]
    versions = [f"Python {platform.python_version()}", f"Ulna {version('ulna')}"]
    versions += [f"{name} {version(DISTRIBUTIONS[name])}" for name in peers]
    lines = [f"{hardware()}. {', '.join(versions)}.", "Median milliseconds; the speed-up is over the fastest peer."]
    lines += notes
    engines = [*dict.fromkeys(name for row in rows for name in row.ours), *peers]
    for threads in dict.fromkeys(row.threads for row in rows):
        chosen = [row for row in rows if row.threads == threads]
        table = [[f"Model, {threads} thread(s)", *engines, "Speed-up"], ["---", *["---:"] * (len(engines) + 1)]]
        for row in chosen:
            times = [f"{row.milliseconds[name]:.3f}" if name in row.milliseconds else "-" for name in engines]
            table.append([row.model.replace("|", r"\|"), *times, f"{row.speed_up:.2f}x" if row.speed_up else "-"])
        if ratios := [row.speed_up for row in chosen if row.speed_up]:
            mean = statistics.geometric_mean(ratios)
            table.append([f"Geometric mean of {len(ratios)}", *[""] * len(engines), f"**{mean:.2f}x**"])
        lines += ["", *(f"| {' | '.join(cells)} |" for cells in table)]
    return "\n".join(lines)


def chart(rows):
    """One bar for each model and thread count. The scale is logarithmic, so that half and double look alike."""
    rows = [row for row in rows if row.speed_up]
    models, counts = (list(dict.fromkeys(getattr(row, field) for row in rows)) for field in ("model", "threads"))
    octaves = [math.log2(row.speed_up) for row in rows]
    low, high = math.floor(min([0, *octaves])), math.ceil(max([1, *octaves]))
    left, top, span, bar = 60 + 7 * max(map(len, ["", *models])), 70, 480, 13
    pitch = bar * len(counts) + 8
    bottom = top + pitch * len(models)

    def x(octave):
        return left + span * (octave - low) / (high - low)

    def text(x, y, content, anchor="start", extra=""):
        return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {extra}>{html.escape(content)}</text>'

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts.append(text(12, 22, "Ulna's speed-up over the fastest peer", extra='font-size="15" font-weight="bold"'))
    parts.append(text(12, 40, hardware(), extra='fill="#666"'))
    for octave in range(low, high + 1):
        parts.append(f'<path d="M{x(octave):.1f} {top - 4}V{bottom}" stroke="{"#ddd" if octave else "#333"}"/>')
        parts.append(text(x(octave), bottom + 16, f"{2.0**octave:.2g}x" if octave < 0 else f"{2**octave}x", "middle"))
    for index, threads in enumerate(counts):
        colour = COLOURS[index % len(COLOURS)]
        parts.append(text(left + 100 * index, 58, f"\N{BLACK SQUARE} {threads} thread(s)", extra=f'fill="{colour}"'))
    for index, model in enumerate(models):
        parts.append(text(left - 10, top + pitch * (index + 0.5), model, "end"))
    for row, octave in zip(rows, octaves, strict=True):
        series = counts.index(row.threads)
        y, (start, end) = top + pitch * models.index(row.model) + bar * series, sorted([x(0), x(octave)])
        colour = COLOURS[series % len(COLOURS)]
        parts.append(f'<rect x="{start:.1f}" y="{y}" width="{end - start:.1f}" height="{bar - 1}" fill="{colour}"/>')
        parts.append(text(end + 4, y + bar - 3, f"{row.speed_up:.2f}x", extra='font-size="11"'))
    size = f'width="{left + span + 60}" height="{bottom + 28}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"]
    )
