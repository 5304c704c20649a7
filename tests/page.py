"""Runs `label` or `view` as its own process, and drives its page in Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import urlopen

import numpy as np
import pytest

from tests.helpers import CHECKOUT, heed_ctrl_c

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# `label` draws the seed of its questions by chance, and a score on a few answers varies with it.
SEEDED = (
    "import runpy, secrets; secrets.randbits = lambda bits: 0; "
    "runpy.run_module('rangeseg', run_name='__main__')"
)


class Served:
    """A command that has printed its page's address."""

    def __init__(self, process):
        self.process = process
        line = process.stdout.readline()
        assert "http" in line, line
        self.address = re.search(r"http\S+", line)[0]

    def ask(self, path, **action):
        with urlopen(
            self.address + path, json.dumps(action).encode() if action else None
        ) as answer:
            return answer.read()

    def colours(self, query=""):
        kind = [("class", "<u2"), ("doubt", "u1"), ("flags", "u1")]
        return np.frombuffer(self.ask(f"colours?{query}"), kind)

    def dots(self, query=""):
        return np.frombuffer(self.ask(f"dots?{query}"), "<f4").reshape(-1, 5)

    def ended(self):
        """Wait for the command to end well, and return the rest of what it has printed."""
        text = self.process.communicate(timeout=120)[0]
        assert self.process.returncode == 0, text
        return text


@contextmanager
def serving(*arguments, **variables):
    line = [sys.executable, "-c", SEEDED, *map(str, arguments)]
    no_screen = dict.fromkeys(("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"), "")
    environment = os.environ | no_screen | {"PYTHONPATH": str(CHECKOUT)} | variables
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, text=True, env=environment, preexec_fn=heed_ctrl_c
    ) as process:
        try:
            yield Served(process)
        finally:
            process.kill()


@contextmanager
def browser_tab(width=1100, height=700):
    """Yield a tab, and fail if its page has had an error or asked for anything from elsewhere."""
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Debian's chromium; run .ci/programs")
    with api.sync_playwright() as playwright:
        flags = [*QUIET, "--enable-unsafe-swiftshader"]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        tab, errors, requests = (
            browser.new_page(viewport={"width": width, "height": height}),
            [],
            [],
        )
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: requests.append(request.url))
        yield tab
        browser.close()
    assert not errors and all(re.match(r"(blob:)?http://127\.0\.0\.1:", url) for url in requests)


def settled(tab):
    """Wait until the page has its answers, and has drawn them."""
    tab.wait_for_selector("body[aria-busy=false]", timeout=120_000)
    tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)
        settled(tab)


def drag(tab, first, *others):
    tab.mouse.move(*first)
    tab.mouse.down()
    for place in others:
        tab.mouse.move(*place)
    tab.mouse.up()
    settled(tab)
