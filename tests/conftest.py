import os
from pathlib import Path

import pytest
from hypothesis import settings

from support import newer_x86
from ulna.backends.cpu import selection, targets

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never read or fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ULNA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        yield


@pytest.fixture(scope="session")
def real_models():
    """A folder of published models, with a manifest.json that lists them."""
    if not (folder := os.environ.get("ULNA_TEST_MODELS")):
        pytest.skip("set ULNA_TEST_MODELS to a folder of real models")
    return Path(folder)


@pytest.fixture(params=["x86-64-v4-vnni", "x86-64-v4", "x86-64-v3-vnni"])
def newer_processor(request, monkeypatch, tmp_path):
    """Loads compile for an x86 processor that this one may not be, and run all the same."""
    if reason := targets.obstacle(targets.named("x86-64-v3")):
        pytest.skip(reason)
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    newer_x86.pretend(monkeypatch, request.param)
    monkeypatch.setattr(targets, "host", targets.host.__wrapped__)
    assert selection.runnable("native").features == targets.named(request.param).features
    yield
    selection._trusted.cache_clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so a skip there means that a check has silently stopped running."""
    report = yield
    if report.skipped and os.environ.get("ULNA_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure here: {report.longrepr}"
    return report


def pytest_addoption(parser):
    parser.addoption("--whole-table", action="store_true", help="run every operator case on every emulated processor")
    parser.addoption("--thorough", action="store_true", help="run the reliability tests at their full length")


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_table: takes minutes, so it runs only with --whole-table")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole-table"):
        items[:] = [item for item in items if not item.get_closest_marker("whole_table")]
