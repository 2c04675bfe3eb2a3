"""`ulna cache`."""

from __future__ import annotations

import click

from ulna import cache, system
from ulna.cli import terminal


@click.command("cache")
@click.option("--clear", is_flag=True, help="Remove every entry. Models that are loaded go on working.")
@terminal.json_option
def command(clear: bool, as_json: bool) -> None:
    """Show or clear the cache of compiled models.

    ULNA_CACHE_DIR moves it. ULNA_CACHE_BYTES sets its size, such as 500M, and 0 turns it off.
    """
    folder, capacity = cache.folder(), cache.CAPACITY.value
    removed = cache.clear() if clear else []
    files = cache.files()
    entries, size = sum(not file.is_partial for file in files), sum(file.size for file in files)
    freed = sum(file.size for file in removed)
    obstacle = None
    if not capacity:
        obstacle = f"{cache.CAPACITY.variable} is 0"
    elif folder.exists() and not system.is_private(folder.stat()):
        obstacle = "other users can write to the folder"
    if as_json:
        sizes = {"bytes": size, "capacity_bytes": capacity, "freed_bytes": freed}
        terminal.show_json({"folder": str(folder), "in_use": not obstacle, "entries": entries} | sizes)
        return
    terminal.show(f"Folder   {folder}")
    terminal.show(f"Entries  {entries}")
    terminal.show(f"Size     {_mebibytes(size)} of {_mebibytes(capacity)}")
    if clear:
        terminal.show(f"Freed    {_mebibytes(freed)}")
    if obstacle:
        terminal.show(f"The cache is not in use: {obstacle}.")


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
