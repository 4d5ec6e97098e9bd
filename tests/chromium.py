"""The installed Chromium, headless, for the tests of pages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

LAPTOP = {"width": 1366, "height": 768}


def _installed_program():
    for name in ("chromium", "chromium-browser", "google-chrome"):
        program = shutil.which(name)
        if program:
            return program
    return None


@contextmanager
def launched():
    program = _installed_program()
    if program is None:
        if os.environ.get("CI"):
            pytest.fail("Chromium is not installed")
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def number(text):
    """Read a number as a page prints it."""
    return float(text.replace("−", "-").replace("masked", "nan"))
