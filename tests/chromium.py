"""The installed Chromium, headless, for the tests of pages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

LAPTOP = {"width": 1366, "height": 768}
PHONE = {"width": 390, "height": 800}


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


def swipe(page, start, across=0, down=0):
    """Drag a finger from the point `start` by this many pixels, on a page that was opened with `has_touch`."""
    session = page.context.new_cdp_session(page)

    def touch(kind, points):
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    n_steps = 8
    touch("touchStart", [start])
    for step in range(1, n_steps + 1):
        share = step / n_steps
        touch("touchMove", [{"x": start["x"] + share * across, "y": start["y"] + share * down}])
    page.wait_for_timeout(150)  # a finger that rests before it lifts does not fling the page on
    touch("touchEnd", [])
    session.detach()


def number(text):
    """Read a number as a page prints it."""
    return float(text.replace("−", "-").replace("masked", "nan"))
