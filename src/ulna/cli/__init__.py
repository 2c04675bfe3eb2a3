"""The `ulna` command. A module in `commands/` that defines `command` is a subcommand of that name."""

from __future__ import annotations

import importlib
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

import ulna
from ulna import system
from ulna.cli import commands
from ulna.text import printable

log = logging.getLogger("ulna")


class Commands(click.Group):
    """Imports only the command that was asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return importlib.import_module(f"{commands.__name__}.{cmd_name.replace('-', '_')}").command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(ulna.__version__, message="ulna %(version)s")
def group() -> None:
    """Run trained neural networks."""
    system.require_linux()


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Every failure ends as one message on standard error and a non-zero status."""
    try:
        with group.make_context("ulna", list(sys.argv[1:] if arguments is None else arguments)) as context:
            group.invoke(context)
    except click.exceptions.Exit as stop:
        sys.exit(stop.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except ulna.InternalError as error:
        log.info("where it happened:", exc_info=True)
        _fail(f"{error}. --verbose shows where", os.EX_SOFTWARE)
    except ulna.Error as error:
        _fail(str(error))
    except (KeyboardInterrupt, click.Abort):
        _fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader has what it wanted. Python flushes once more at exit, which must not fail in its turn.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except MemoryError as error:
        _fail(f"out of memory. {error}".strip())
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error))
    except ImportError as error:
        _fail(f"a package that this command needs is missing or broken: {error}")
    except Exception as error:
        log.info("where it happened:", exc_info=True)
        _fail(f"this is a fault in Ulna; --verbose shows where. {type(error).__name__}: {error}", os.EX_SOFTWARE)
    sys.exit(0)


def _fail(message: str, status: int = 1) -> NoReturn:
    # Further lines are indented, so that a name with a line break cannot pose as a message of its own.
    first, *rest = map(printable, message.split("\n"))
    click.echo("\n".join([f"Error: {first}", *(line if line[:1] == " " else f"  {line}" for line in rest)]), err=True)
    sys.exit(status)
