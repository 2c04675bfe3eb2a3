"""The C header of an exported model. Text from the model appears only in string literals, escaped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from ulna.backends.cpu.export.layout import End, Layout, Status
from ulna.graph import Graph
from ulna.runtime.abi import ALIGNMENT

_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "bool": "uint8_t",
}
_STATUS_TEXTS = {
    Status.OK: "success",
    Status.BAD_ARGUMENT: "a pointer is null, the arena is misaligned, or the thread count is below 1",
    Status.NOT_INITIALIZED: "the arena has not been initialized for this model",
    Status.WRONG_PROCESSOR: "the processor lacks instructions that the model was compiled for",
    Status.TOO_LARGE: "an input, or the state, is larger than the model was exported for",
}


def header_text(graph: Graph, layout: Layout, name: str) -> str:
    prefix = name.upper()
    inputs = list(zip((value.name for value in graph.inputs), layout.inputs, strict=False))
    outputs = list(zip(graph.output_names, layout.outputs, strict=False))
    tensors = "\n".join([*_tensors(f"{name}_input", inputs), *_tensors(f"{name}_output", outputs)])
    statuses = "\n".join(f"#define {prefix}_{status.name} ({status.value})" for status in Status)
    texts = {f"{prefix}_{status.name}": text for status, text in _STATUS_TEXTS.items()}
    texts |= {str(number): text for number, text in enumerate(layout.problems, 1)}
    cases = "\n".join(f"    case {status}: return {_string(text)};" for status, text in texts.items())
    return f"""\
/* A neural network, compiled by Ulna for {layout.target.name}. Link with {name}.o and -lm.
 *
 * The object holds the code and the weights. It allocates nothing and has no variables: all that changes is in an
 * arena that you provide. An arena serves one run at a time, and any number of arenas may be in use at once.
 */
#ifndef {prefix}_ULNA_MODEL_H
#define {prefix}_ULNA_MODEL_H

#include <stdint.h>

#define {prefix}_TARGET "{layout.target.name}"
#define {prefix}_ARENA_BYTES {layout.arena_bytes} /* A multiple of the alignment. */
#define {prefix}_ARENA_ALIGNMENT {ALIGNMENT}
#define {prefix}_THREADS {layout.threads} /* The most that {name}_run_shared can keep busy. */

/* Inputs and outputs, in the model's order. Each is dense, with its last axis fastest, and aligned for its type.
 * A 16-bit float is held as its bits, and a bool as 0 or 1. A scalar has rank 0 and the shape {{1}}.
 * OPEN_AXES has a bit for each axis that varies. SHAPE, ELEMENTS and BYTES are then the most.
 * Where there is a scale, real = scale * (stored - zero point).
 */
{tensors}
/* What the functions return. A positive status means that a value or a size of an input is out of range for a layer. */
{statuses}

#ifdef __cplusplus
extern "C" {{
#endif

/* Prepares an arena of {prefix}_ARENA_BYTES, aligned to {prefix}_ARENA_ALIGNMENT, whatever it held before.
 * Recurrent state lasts from run to run in the arena; call this again to clear it.
 */
int {name}_init(void *arena);

/* Runs the model on the calling thread. An output must not overlap an input, another output or the arena.
 * After a failure the outputs are meaningless, and recurrent state is as it was.
 */
int {name}_run(void *arena, const void *const *inputs, void *const *outputs);

/* Shares one run between your own threads. Make exactly `threads` calls with the same arguments, one from each.
 * Every call returns the run's status once the outputs are complete. Work goes to whichever threads have arrived,
 * so a late one delays nothing. All the calls must have returned before the arena's next run begins.
 */
int {name}_run_shared(void *arena, const void *const *inputs, void *const *outputs, int threads);

/* The same, for sizes that vary. Each shape is an array of RANK extents. The inputs are dense in the shapes that you
 * give, and the outputs in those that a successful run reports. Every output needs room for its largest shape.
 * Either list, and any shape in one, may be null. An input then has its largest shape, as in the functions above.
 */
int {name}_run_sized(void *arena, const void *const *inputs, const int64_t *const *input_shapes,
                     void *const *outputs, int64_t *const *output_shapes, int threads);

static inline const char *{name}_status_text(int status) {{
    switch (status) {{
{cases}
    default: return "unknown status";
    }}
}}

#ifdef __cplusplus
}}
#endif

#endif
"""


def _tensors(stem: str, tensors: list[tuple[str, End]]) -> Iterator[str]:
    yield f"#define {stem.upper()}_COUNT {len(tensors)}"
    yield f"#define {stem.upper()}_SIZES {_list([end.bytes for _, end in tensors] or [0])} /* In bytes. */\n"
    for position, (label, end) in enumerate(tensors):
        type = end.type
        yield f"typedef {_C_TYPES.get(type.dtype.name, f'{type.dtype.name}_t')} {stem}{position}_t;"
        for key, value in _facts(label, end).items():
            yield f"#define {stem.upper()}{position}_{key} {value}"
        yield ""


def _facts(label: str, end: End) -> dict[str, object]:
    type = end.type
    facts = {
        "NAME": _string(label),
        "TYPE": _string(type.dtype.name),
        "RANK": type.rank,
        "SHAPE": _list(end.largest or [1]),
        "ELEMENTS": math.prod(end.largest),
        "BYTES": end.bytes,
        "OPEN_AXES": hex(sum(1 << axis for axis, extent in enumerate(type.shape) if not isinstance(extent, int))),
    }
    if not (quantization := type.quantization):
        return facts
    scales = [f"{scale:.8e}f" for scale in quantization.scales]
    if quantization.axis is None:
        return facts | {"SCALE": scales[0], "ZERO_POINT": f"({quantization.zero_point})"}
    zero_points = _list(quantization.zero_points)
    return facts | {"QUANTIZED_AXIS": quantization.axis, "SCALES": _list(scales), "ZERO_POINTS": zero_points}


def _list(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _string(text: str) -> str:
    """A question mark is escaped too, since two may start a trigraph."""
    codes = text.encode(errors="replace")
    return '"' + "".join(chr(c) if 32 <= c < 127 and c not in b'"\\?' else f"\\{c:03o}" for c in codes) + '"'
