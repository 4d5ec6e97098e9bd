"""The installed Chromium, headless, for the tests of pages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

LAPTOP = {"width": 1366, "height": 768}


@contextmanager
def launched():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def number(text):
    """A number as a page prints it."""
    return float(text.replace("−", "-").replace("masked", "nan"))
