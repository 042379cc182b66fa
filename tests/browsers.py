"""Debian's Chromium and Firefox, without a window and without a way to the network."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

from tests.support import need, wait_until

BROWSERS = ("chromium", "firefox")
_CHROMIUM_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    " disable-component-update disable-dev-shm-usage"
)
_FIREFOX_SETTINGS = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "app.normandy.enabled": False,
    "toolkit.telemetry.enabled": False,
}


def _program(name):
    need(path := shutil.which(name), f"needs {name}")
    return path


def _start(name, dark):
    """With the path of its driver, Selenium downloads nothing."""
    if name == "chromium":
        options = webdriver.ChromeOptions()
        options.binary_location = _program("chromium")
        for flag in _CHROMIUM_FLAGS.split() + ["no-sandbox"] * (os.geteuid() == 0):
            options.add_argument(f"--{flag}")
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
        options.add_argument(f"--blink-settings=preferredColorScheme={int(not dark)}")
        return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))
    options = webdriver.FirefoxOptions()
    options.binary_location = _program("firefox-esr")
    options.add_argument("--headless")
    for key, value in _FIREFOX_SETTINGS.items():
        options.set_preference(key, value)
    options.set_preference("layout.css.prefers-color-scheme.content-override", int(not dark))
    return webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver")))


@contextmanager
def browser_called(name, dark=False):
    driver = _start(name, dark)
    try:
        yield Browser(driver)
    finally:
        driver.quit()


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path, width=1100, height=800):
        """In a frame, since no window is as narrow as a phone."""
        frame = f'<iframe src="{path.name}" style="border:0;width:{width}px;height:{height}px"></iframe>'
        (around := path.with_suffix(".frame.html")).write_text(
            f'<!doctype html><body style="margin:0">{frame}'
        )
        self.driver.set_window_size(max(600, width + 40), height + 200)
        self.driver.get(around.as_uri())
        self.driver.switch_to.frame(0)
        wait_until(lambda: all(each.text for each in self.all(".readout")), 20, "the plots")

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return Array.from(document.querySelectorAll(arguments[0]), (each) => each.textContent)"
        return self.run(script, selector)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def point(self, across, up=0.5, *, drag_to=None, kind="mouse", plot=0):
        """At shares of a plot's width and height. Returns what the plot then says."""
        area = self.all(".u-over")[plot]
        self.run("arguments[0].scrollIntoView({block: 'center'})", area)
        size, actions = area.size, ActionBuilder(self.driver, mouse=PointerInput(kind, kind), duration=20)

        def move(share):
            x, y = round((share - 0.5) * size["width"]), round((0.5 - up) * size["height"])
            actions.pointer_action.move_to(area, x, y)

        move(across)
        if kind == "touch" or drag_to is not None:
            actions.pointer_action.pointer_down()
            move(across if drag_to is None else drag_to)
            actions.pointer_action.pointer_up()
        actions.perform()
        return self.texts(".readout")[plot]

    def sees(self, node):
        """Whether it is on the screen, and nothing covers or clips it."""
        script = """const box = arguments[0].getBoundingClientRect();
            return arguments[0].contains(document.elementFromPoint(box.left + 5, box.top + box.height / 2))"""
        return self.run(script, node)

    def overflows(self):
        return self.run("return document.documentElement.scrollWidth > document.documentElement.clientWidth")
