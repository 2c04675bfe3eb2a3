"""`ulna exec`."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

import click

from ulna import Error, compat


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is the name of a module, as for python -m.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(is_module: bool, program: str, arguments: tuple[str, ...]) -> None:
    """Run a Python program that was written for PyArmNN, TFLite or ONNX Runtime.

    Its imports of those resolve to Ulna. Its arguments, exit status and tracebacks are as under python.
    """
    if not (is_module or Path(program).exists()):
        raise Error(f"there is no file {program}")
    compat.install()
    sys.argv[:] = program, *arguments
    sys.path[0] = str(Path.cwd() if is_module else Path(program).resolve().parent)
    try:
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals["__name__"] in (__name__, runpy.__name__):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)
