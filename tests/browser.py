"""A real browser, for the tests of pages."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from tests.support import IN_CI, unavailable

_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_chromium = pytest.mark.skipif(not _PATH and not IN_CI, reason="needs chromium or google-chrome on PATH")


@contextmanager
def chromium():
    if not _PATH:
        unavailable(needs_chromium.kwargs["reason"])
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=_PATH, args=["--no-proxy-server"])
