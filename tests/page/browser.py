"""A real TensorBoard on loopback, and headless Chromium. The benchmark uses them too."""

import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import psutil
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=[*QUIET, "--disable-sync", "--no-first-run"]
        )
        yield browser
        browser.close()


@contextmanager
def tensorboard(log_dir, *flags):
    """Yields its URL."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(log_dir), "--host", "127.0.0.1", "--port", "0"]
    process = subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True)
    try:
        said = ""
        for line in process.stderr:
            said += line
            if started := re.match(r"TensorBoard \S+ at (\S+)", line):
                break
        else:
            raise RuntimeError(f"TensorBoard did not start:\n{said}")
        threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
        yield started[1]
    finally:
        for each in psutil.Process(process.pid).children(recursive=True):
            each.kill()
        process.kill()
        process.wait()


def open_tab(page, url):
    """The Probe tab's frame, once it has drawn."""
    page.goto(f"{url}#probe")
    return settled(page.wait_for_selector("iframe[src$='name=probe']").content_frame())


def settled(frame):
    frame.wait_for_selector("body[aria-busy=false]", state="attached")
    return frame


def click_cell(frame, step, name, run=0):
    """Moves the mouse to a cell of the heat map and clicks."""
    plot = frame.locator(".map .js-plotly-plot").nth(run)
    x, y = plot.evaluate(
        """(plot, [step, name]) => {
            const row = plot.layout.meta.rows.findIndex((row) => row[1] === name);
            const [x, y] = [plot.layout.xaxis.range, plot.layout.yaxis.range];
            const area = plot.querySelector(".xy .nsewdrag").getBoundingClientRect();
            return [area.width * (step - x[0]) / (x[1] - x[0]), area.height * (row - y[1]) / (y[0] - y[1])];
        }""",
        [step, name],
    )
    area = plot.locator(".xy .nsewdrag")
    # Plotly clicks the point of its last label, which it updates late, and takes two quick clicks for a double one.
    plot.page.mouse.move(0, 0)
    plot.page.wait_for_timeout(plot.evaluate("plot => plot._context.doubleClickDelay"))
    plot.evaluate("plot => Plotly.Fx.unhover(plot)")
    area.hover(position={"x": x, "y": y}, force=True)
    plot.locator(".hovertext").wait_for()
    area.click(position={"x": x, "y": y}, force=True)
