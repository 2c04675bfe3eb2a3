"""Running the `ulna` command within the test's process, and models that show what it fed them."""

import contextlib
import io
import json
from dataclasses import dataclass, replace

import pytest

from support.tflite_files import Layer, Subgraph, build, constant, pack
from ulna.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    def assert_refused(self, *phrases, status=1):
        assert (self.status, self.out) == (status, "")
        assert sum(line.startswith("Error: ") for line in self.err.splitlines()) == 1
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert phrase in self.err


def ulna_command(*arguments):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return Outcome(stop.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def echo(*inputs):
    """A model that gives each input back, as "NAME out"."""
    layers = [Layer("RESHAPE", [x, constant(x.shape, "int32")], [replace(x, name=f"{x.name} out")]) for x in inputs]
    return build(Subgraph(layers, outputs=[layer.outputs[0] for layer in layers]))


def write_echo(folder, *inputs):
    (folder / "echo.tflite").write_bytes(pack(echo(*inputs)))
    return folder / "echo.tflite"
