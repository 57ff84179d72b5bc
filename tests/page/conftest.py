import os

import pytest

from tests.page.browser import CHROMIUM, chromium


@pytest.fixture(scope="package")
def browser():
    if CHROMIUM is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("The page's tests need chromium on PATH, such as from `apt-get install chromium`.")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A browser tab that fails the test on any error in the probe's page, and on a request to another host."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.set_default_timeout(30_000)
    faults = []

    def note(message):
        # TensorBoard's own page asks for its fonts without the path prefix.
        if message.type == "error" and "/font-roboto/" not in message.location["url"]:
            faults.append((message.text, message.location["url"]))

    page.on("console", note)
    page.on("pageerror", lambda error: faults.append(error))
    local = ("http://127.0.0.1:", "file:", "data:", "blob:", "about:")
    page.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
    yield page
    page.close()
    assert not faults
