"""The disk cache: when it is used, and that trouble with it never costs a result."""

import hashlib
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ulna
from support import ROOT
from support.command_line import ulna_command
from support.onnx_files import build, noise
from support.tflite_files import Layer, Tensor, constant, write
from ulna import cache, system
from ulna.backends.reference import ReferenceBackend
from ulna.compiler.models import Network

X = np.float32([[1, 2, 3]])


def scaler(factor):
    x = Tensor("float32", (1, 3), name="x")
    return write(Layer("MUL", [x, constant([factor] * 3, "float32")], [Tensor("float32", name="y")]))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    ulna.load(ulna.builder.graph(-ulna.builder.input("x", [1])))  # What any first load stores goes elsewhere.
    cache.key()
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Loads a `scaler`, checks what it computes, and tells whether that took a compilation."""
    calls, compile_model = [], Network.compiled
    monkeypatch.setattr(Network, "compiled", lambda *given: calls.append(1) or compile_model(*given))

    def load(factor=2, source=None, **options):
        calls.clear()
        model = ulna.load(source or scaler(factor), **options)
        x = np.broadcast_to(X, model.inputs[0].shape)
        np.testing.assert_array_equal(model.run(x)["y"], x * factor)
        return bool(calls)

    return load


def test_a_second_load_is_a_hit(compiles, folder):
    assert [compiles(), compiles()] == [True, False]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))


def test_the_key_is_the_content_not_the_path(compiles, tmp_path):
    path = tmp_path / "model.tflite"
    for factor in (2, 3):
        path.write_bytes(scaler(factor))
        os.utime(path, (0, 0))
        assert compiles(factor, path)
        assert not compiles(factor)


def test_the_key_has_the_options_the_device_and_the_code(compiles, monkeypatch):
    assert compiles()
    assert compiles(backends=["reference"])
    assert compiles(shapes={"x": [2, 3]})
    assert not compiles(shapes={"x": (np.int64(2), 3)})
    monkeypatch.setattr(ReferenceBackend, "fingerprint", lambda _: "another device")
    assert compiles()
    monkeypatch.setattr(cache, "_code_version", lambda: "another version")
    assert compiles()


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: bytes(len(data)),
        lambda data: flipped(data, 7),
        lambda data: flipped(data, 200),
        lambda data: flipped(data, len(data) - 1),
    ],
)
def test_a_damaged_entry_is_replaced(compiles, folder, damage):
    compiles()
    (entry,) = folder.glob("*.plan")
    data = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(damage(data))
    assert [compiles(), compiles()] == [True, False]


def test_a_cache_that_cannot_be_made(compiles, folder):
    folder.write_text("a file is in the way")
    assert [compiles(), compiles()] == [True, True]


def test_a_read_only_cache_is_still_read(compiles, folder, monkeypatch):
    def refuse(*_):  # Permission bits would not stop a test that runs as root.
        raise OSError(30, "Read-only file system")

    compiles(2)
    before = set(folder.iterdir())
    monkeypatch.setattr(Path, "replace", refuse)
    assert [compiles(2), compiles(3), compiles(3)] == [False, True, True]
    assert set(folder.iterdir()) == before


def test_a_warm_start_imports_no_compiler():
    model = ROOT / "examples/digits.tflite"
    script = "import sys, ulna; ulna.load(sys.argv[1]).run([[[[0]] * 8] * 8]); print(*sys.modules)"
    for _ in ("cold", "warm"):
        modules = subprocess.check_output([sys.executable, "-c", script, model], text=True)
    heavy = (
        "ulna.ops",
        "ulna.passes",
        "ulna.lowering.rules",
        "ulna.formats.tflite",
        "ulna.backends.cpu.kernels",
        "llvmlite",
        "onnx",
        "ml_dtypes",
    )
    assert [name for name in modules.split() if name.startswith(heavy)] == []


def entry_of(compiles, folder, factor):
    before = set(folder.glob("*.plan"))
    assert compiles(factor, backends=["reference"])
    (entry,) = set(folder.glob("*.plan")) - before
    return entry


def age(path, hours):
    os.utime(path, (0, time.time() - 3600 * hours))


@pytest.mark.parametrize("mode", [0o720, 0o1777])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(compiles, folder, mode, caplog):
    compiles(2)
    before = set(folder.iterdir())
    folder.chmod(mode)
    assert [compiles(2), compiles(3)] == [True, True]
    assert set(folder.iterdir()) == before
    assert caplog.text.count("other users can write to it") == 1
    assert "not in use: other users can write" in ulna_command("cache").out


def test_an_entry_that_others_can_write_is_replaced(compiles, folder):
    entry_of(compiles, folder, 2).chmod(0o666)
    assert [compiles(backends=["reference"]), compiles(backends=["reference"])] == [True, False]


def test_only_the_user_and_root_are_trusted_as_owners(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    owned = [system.is_private(SimpleNamespace(st_uid=owner, st_mode=0o755)) for owner in (0, 1000, 1001)]
    assert owned == [True, True, False]


@pytest.mark.parametrize("bound", ["bytes", "entries"])
def test_the_least_recently_used_go_first(compiles, folder, monkeypatch, bound):
    entries = [entry_of(compiles, folder, factor) for factor in (2, 3, 4)]
    for entry, hours in zip(entries, (9, 8, 7), strict=True):
        age(entry, hours)
    if bound == "bytes":
        monkeypatch.setenv("ULNA_CACHE_BYTES", str(entries[0].stat().st_size * 7 // 2))
    else:
        monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    assert not compiles(2, backends=["reference"])
    newest = entry_of(compiles, folder, 5)
    assert set(folder.iterdir()) == {entries[0], entries[2], newest}


def test_an_entry_larger_than_the_cache_evicts_nothing(compiles, folder, monkeypatch):
    entry = entry_of(compiles, folder, 2)
    monkeypatch.setenv("ULNA_CACHE_BYTES", "64K")
    cache.store(cache.key("large"), np.zeros(65 << 10, np.uint8))
    assert list(folder.iterdir()) == [entry]


def test_a_model_larger_than_the_cache_says_so_once(compiles, folder, monkeypatch, caplog):
    monkeypatch.setenv("ULNA_CACHE_BYTES", "100")
    assert [compiles(7), compiles(7), list(folder.iterdir())] == [True, True, []]
    assert caplog.text.count("too large for the cache") == 1


def test_a_settled_file_is_not_read_again_and_no_change_goes_unseen(compiles, tmp_path, monkeypatch):
    path, reads, file_digest = tmp_path / "model.tflite", [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: reads.append(1) or file_digest(*given))
    path.write_bytes(scaler(2))
    assert compiles(2, path) and not (cache.folder() / "stamps").exists()  # It is too fresh to trust.
    monkeypatch.setattr(cache, "_FRESH_SECONDS", 0.02)
    time.sleep(0.05)
    compiles(2, path)
    reads.clear()
    assert (compiles(2, path), reads) == (False, [])
    before = path.stat()
    path.write_bytes(scaler(3))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compiles(3, path)


def test_a_cache_serves_a_copy_of_the_install_on_a_machine_with_other_memory(tmp_path):
    """As when it is filled while an image is built."""
    script = """if True:
        import sys, ulna.system
        ulna.system.memory_bytes = lambda: int(sys.argv[2]) << 30
        ulna.load(sys.argv[1])
        print("llvmlite" in sys.modules)"""
    compiled = []
    for gibibytes in "42":
        copy = tmp_path / gibibytes
        shutil.copytree(Path(ulna.__file__).parent, copy / "ulna", copy_function=shutil.copyfile)
        model = shutil.copyfile(ROOT / "examples/digits.tflite", copy / "digits.tflite")
        compiled += subprocess.check_output(
            [sys.executable, "-c", script, model, gibibytes], cwd=copy, text=True
        ).split()
    assert compiled == ["True", "False"]


def test_branches_share_their_weights(folder):
    arm = "{0} () => (r{0}) {{ p{0} = MatMul(x, w) r{0} = {1}(p{0}) }}".format
    body = f"y = If<then_branch = {arm('a', 'Relu')}, else_branch = {arm('b', 'Neg')}>(flag)"
    weights = noise(512, 512)
    ulna.load(build("float[n, 512] x, bool flag", body, w=weights).SerializeToString())
    assert max(entry.stat().st_size for entry in folder.glob("*.plan")) < 1.1 * weights.nbytes


def test_a_size_of_zero_turns_it_off(compiles, folder, monkeypatch):
    compiles(2)
    before = set(folder.iterdir())
    monkeypatch.setenv("ULNA_CACHE_BYTES", "0")
    assert [compiles(2), compiles(3), set(folder.iterdir())] == [True, True, before]


def fork(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def test_a_full_disk(compiles, folder):
    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert [compiles(), compiles()] == [True, True]

    (child := fork(with_little_room)).join()
    assert (child.exitcode, list(folder.iterdir())) == (0, [])


def test_a_writer_that_is_killed_leaves_no_entry_and_its_remains_are_removed(compiles, folder):
    def die_while_storing():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        compiles(backends=["reference"])

    (child := fork(die_while_storing)).join()
    (partial,) = folder.iterdir()
    assert (child.exitcode, partial.suffix) == (-signal.SIGKILL, ".partial")
    assert compiles(backends=["reference"]) and partial.exists()  # Its writer could still be at work.
    age(partial, 1)
    assert compiles(3) and not partial.exists()


def test_two_processes_store_evict_and_fetch_the_same_entries(monkeypatch):
    monkeypatch.setenv("ULNA_CACHE_BYTES", "150K")

    def churn():
        hits = 0
        for turn in range(200):
            name, content = cache.key(str(turn % 3)), np.full(60_000, turn % 3, np.uint8)
            cache.store(name, content)
            if (found := cache.fetch(name)) is not None:
                np.testing.assert_array_equal(found, content)
                hits += 1
        assert hits

    children = [fork(churn), fork(churn)]
    assert [child.join() or child.exitcode for child in children] == [0, 0]


def test_the_command_shows_and_clears_only_what_is_the_caches(compiles, folder):
    assert ulna_command("cache", "--clear", "--json").json["entries"] == 0
    size, model = entry_of(compiles, folder, 2).stat().st_size, ulna.load(scaler(2), backends=["reference"])
    (folder / "holiday.plan").write_text("the user's")
    shown = {"folder": str(folder), "in_use": True, "capacity_bytes": 2 << 30}
    assert ulna_command("cache", "--json").json == shown | {"entries": 1, "bytes": size, "freed_bytes": 0}
    assert "Entries  1\n" in ulna_command("cache").out
    assert ulna_command("cache", "--clear", "--json").json == shown | {"entries": 0, "bytes": 0, "freed_bytes": size}
    assert [path.name for path in folder.iterdir()] == ["holiday.plan"]
    assert model.run(X)["y"].tolist() == [[2, 4, 6]]
