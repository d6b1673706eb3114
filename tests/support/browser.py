"""Pages in a real Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser:
        yield browser


@contextmanager
def opened(tab, path):
    """Shows the file until its charts are drawn. At the end, it must have logged no error and requested nothing."""
    faults = []

    def logged(message):
        if message.type == "error":
            faults.append(message.text)

    def raised(error):
        faults.append(error.stack or error.message)

    def requested(request):
        if request.url != path.as_uri() and not request.url.startswith("data:"):
            faults.append(f"requested {request.url}")

    listeners = {"console": logged, "pageerror": raised, "request": requested}
    for event, listener in listeners.items():
        tab.on(event, listener)
    try:
        tab.goto(path.as_uri())
        tab.locator("main[aria-busy=false]").wait_for()
        assert not faults, faults
        yield tab
        assert not faults, faults
    finally:
        for event, listener in listeners.items():
            tab.remove_listener(event, listener)
