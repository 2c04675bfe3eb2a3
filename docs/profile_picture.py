"""Remake profile.png: `uv run docs/profile_picture.py MODEL`. It needs `chromium` on the PATH, and an idle machine."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --hide-scrollbars --window-size=1280,720"

with tempfile.TemporaryDirectory() as folder:
    page, shot = Path(folder, "report.html"), Path(folder, "shot.png")
    profile = ["profile", sys.argv[1], "--threads", "1", "--runs", "100", "--top", "3", "--html", page]
    subprocess.run([sys.executable, "-m", "ulna", *profile], check=True)
    flags = FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium will not start as root with one.
    browser = ["chromium", *flags, f"--user-data-dir={folder}/browser", f"--screenshot={shot}", page.as_uri()]
    subprocess.run(browser, check=True, capture_output=True)
    Image.open(shot).convert("RGB").save(Path(__file__).with_name("profile.png"), optimize=True)
