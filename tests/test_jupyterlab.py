"""The explorer inside a real JupyterLab, which the test serves on this machine and drives in Chromium."""

import os
import secrets
import socket
import subprocess
import sys
import time

import chromium
import nbformat
import oracles
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

TEXT = "la^li^la\nbo^bu^"
PATIENCE = 180  # seconds, for a server and then a kernel to start on a busy machine


@pytest.fixture
def lab(tmp_path):
    """The address and the token of a JupyterLab that serves `tmp_path`, with none of the user's settings."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folders = "JUPYTER_CONFIG_DIR JUPYTER_DATA_DIR JUPYTER_RUNTIME_DIR IPYTHONDIR".split()
    token = secrets.token_hex()
    log = tmp_path / "server.log"
    environment = os.environ | {name: str(tmp_path / f".{name}") for name in folders} | {"JUPYTER_TOKEN": token}
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--port-retries=0"]
    flags += [  # each of these would ask the internet
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with log.open("w") as output:
        command = [sys.executable, "-m", "jupyterlab", *flags]
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE
        while "is running at" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", token
    finally:
        server.terminate()  # it stops its kernels first
        server.wait(PATIENCE)


def test_a_cell_shows_an_explorer_that_answers_the_mouse_and_the_keyboard(lab, dat, tmp_path):
    code = f"import interp\ninterp.explore('dat-tiny', {TEXT!r}, correct='bo', wrong='bu')"
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=metadata)
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    answers = dat.to_single_token("bo"), dat.to_single_token("bu")
    without = oracles.edited_logits(dat, TEXT, [(2, 5)], slice(None), lambda *_: 0)
    effect = (oracles.margins(without, *answers) - oracles.margins(dat(TEXT), *answers)).item()

    address, token = lab
    with chromium.launched() as browser:
        page = browser.new_page(viewport=chromium.LAPTOP)
        page.set_default_timeout(1000 * PATIENCE)
        page.goto(f"{address}/lab/tree/explore.ipynb?token={token}")
        page.locator("#jp-main-statusbar").get_by_text("| Idle").wait_for()  # until then, running a cell does nothing
        page.locator(".jp-CodeCell .cm-content").click()
        page.keyboard.press("Control+Enter")

        frame = page.frame_locator(".jp-OutputArea iframe")
        frame.locator("[data-head='2.4']").click()
        expect(frame.locator("#pattern h2")).to_have_text("Attention of relational head 2.4")
        page.keyboard.press("ArrowRight")  # which JupyterLab must not take for itself
        expect(frame.locator("[data-head='2.5']")).to_be_focused()
        expect(frame.locator("#without-head caption")).to_have_text("Head 2.5 zeroed")
        shown = chromium.number(frame.locator("#without-head .effect td").inner_text())
        assert shown == pytest.approx(effect, abs=1e-3)

        frame.locator("#text [data-position='6']").click()
        expect(frame.locator("#tint")).to_contain_text("head 2.5 looks from “bo” (position 6)")
        assert frame.locator("html").evaluate("page => page.scrollWidth <= page.clientWidth")
        assert "#" not in page.url
