"""`ulna devices`."""

from __future__ import annotations

import click

from ulna.backends.opencl import devices
from ulna.cli import terminal

_FACTS = ("name", "kind", "platform", "driver", "compute_units", "memory_bytes", "float16", "float64")


@click.command("devices")
@terminal.json_option
def command(as_json: bool) -> None:
    """List the OpenCL devices that --device can name.

    The opencl backend uses the first unless it is told otherwise.
    """
    found = devices.listed()
    if as_json:
        terminal.show_json({"devices": [{fact: getattr(device, fact) for fact in _FACTS} for device in found]})
        return
    for number, device in enumerate(found):
        floats = ", ".join(["float16"] * device.float16 + ["float32"] + ["float64"] * device.float64)
        terminal.show(f"{number}  {device.name} ({device.kind})")
        terminal.show(f"   {device.platform}, driver {device.driver}")
        terminal.show(f"   {device.compute_units} compute units, {device.memory_bytes / 2**30:.1f} GiB; {floats}")
