"""The page, in headless Chromium with the network off.

CKPTFMT_SCREENSHOTS names a folder for pictures of it, and CKPTFMT_REPORT_TENSORS says how many
tensors the large page has.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

import ckptfmt
from ckptfmt import Checkpoint, Group, Optimizer
from tests.required import missing

pytestmark = pytest.mark.xdist_group("browser")

FLAGS = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage --hide-scrollbars
"""
MARKUP = '</script><img src=x onerror="document.title=1"><a href="#x">link</a><b>&amp;%{y}<!--'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        missing("no chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in FLAGS.split():
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.add_argument(f"--user-data-dir={tmp_path_factory.mktemp('profile')}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        chromium.set_network_conditions(offline=True, latency=0, throughput=0)
        yield chromium


class Page:
    def __init__(self, browser, path, width=1280, height=800):
        self.browser = browser
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get(path.as_uri())
        self.wait(lambda: self.all("body.ready") or "could not" in self["#summary"].text)
        self.check_quiet()

    def __getitem__(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def evaluate(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)"
        )

    def wait(self, condition):
        WebDriverWait(self.browser, 120, 0.1).until(lambda _: condition())

    def point_at_cell(self, row, save, saves):
        """Return the actions that put the mouse over a cell of the heat map."""
        plot, label = self["#heat .nsewdrag"], self.all("#names .label")[row]
        x = plot.rect["x"] + plot.rect["width"] * (save + 0.5) / saves
        return ActionChains(self.browser).move_to_element_with_offset(
            label, x - label.rect["x"] - label.rect["width"] / 2, 0
        )

    def check_quiet(self):
        """A refused request or script would be logged, and one that went through would be timed."""
        assert self.browser.get_log("browser") == []
        assert self.evaluate("performance.getEntriesByType('resource').length") == 0


@pytest.fixture(scope="module")
def run_page(diverging_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(diverging_run.path(5).parents[1])
        ckptfmt.report("run", path)
    return path


@pytest.mark.parametrize(("width", "height"), [(1280, 800), (390, 760)])
def test_the_first_screen_shows_the_layer_that_diverged(browser, run_page, width, height):
    page = Page(browser, run_page, width, height)
    if folder := os.environ.get("CKPTFMT_SCREENSHOTS"):
        browser.save_screenshot(Path(folder, f"report-{width}.png"))
    for selector in (".card.bad strong", ".card.notable strong", "#names .label"):
        assert page[selector].text.startswith("blocks.2.linear1.")
        assert page[selector].rect["y"] + page[selector].rect["height"] < height
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_it_sorts_filters_and_opens_a_tensor(browser, run_page, diverging_run):
    page = Page(browser, run_page)
    Select(page["#order"]).select_by_value("name")
    page["#filter"].send_keys("LINEAR2*weight")
    assert page.texts("#names .label") == [f"blocks.{n}.linear2.weight" for n in range(4)]

    page.point_at_cell(row=1, save=2, saves=11).pause(0.2).click().perform()
    name = "blocks.1.linear2.weight"
    page.wait(lambda: page["#tensor-name"].text == name)
    assert Select(page["#save"]).first_selected_option.text == "step 15"
    with diverging_run.load(step=15) as saved:
        values = saved.weights[name].numpy()
        moment = saved.optimizers["main"].slots[name]["exp_avg"].numpy()
        [change] = [
            r for r in ckptfmt.diff(diverging_run.path(10), saved).ranking if r.name == name
        ]
    assert page.texts("#moments td:first-child") == ["weight", "first moment", "second moment"]
    shown = page.texts("#moments tr:nth-child(2) td")
    expected = [values.mean(), values.std(), values.min(), values.max(), np.linalg.norm(values)]
    assert list(map(float, shown[1:6])) == pytest.approx(expected, rel=0.05)
    assert float(shown[6].removesuffix("%")) == pytest.approx(100 * change.relative, rel=0.01)

    page["#moments button"].click()
    bars = page.evaluate("document.getElementById('histogram').data[0]")
    edges = np.array([*bars["x"], bars["x"][-1] + bars["width"]]) - bars["width"] / 2
    assert bars["y"] == pytest.approx(np.histogram(moment, edges)[0] / moment.size, abs=1e-3)

    assert page.evaluate("document.getElementById('rate-chart').data[0].y") == [2e-3] * 11
    assert page["#metric"].get_attribute("value") == "loss"
    assert "blocks.*.linear1" in page.texts("#groups .label")
    assert "error [" in page["#findings details[open]"].text
    page.check_quiet()


def test_text_from_a_file_stays_text(browser, tmp_path):
    def at(step, value):
        weight = np.full(2, value)
        optimizer = Optimizer(
            groups=[Group([MARKUP], {"lr": 0.1})], slots={MARKUP: {MARKUP: weight.copy()}}
        )
        return Checkpoint(
            weights={MARKUP: weight},
            optimizers={MARKUP: optimizer, "other": optimizer},
            state={MARKUP: 1.5},
            step=step,
        )

    first = tmp_path / "<img src=y>"
    ckptfmt.save(at(1, 1.0), first)
    ckptfmt.report([first, at(2, 2.0), at(3, np.nan)], tmp_path / "page.html")
    page = Page(browser, tmp_path / "page.html")
    page.point_at_cell(row=0, save=1, saves=3).perform()
    page.wait(lambda: page.all("#heat .hovertext"))
    for selector in ("#names .label", ".card strong", "#tensor-name", "#metric option"):
        assert page.texts(selector)[0] == MARKUP
    for selector in ("#heat .hovertext", "#metric-chart .ytitle", "#rate-chart .legendtext", "li"):
        assert MARKUP in page.texts(selector)[0]
    assert page.all("img, a") == []
    assert browser.title == "ckptfmt report"
    page.check_quiet()


def test_a_large_model_is_shown_a_page_at_a_time(browser, tmp_path):
    count = int(os.environ.get("CKPTFMT_REPORT_TENSORS", 1000))
    values = np.random.default_rng(0).normal(size=(count, 16))
    moved = values * 1.01
    moved[777] *= 50
    saves = [
        Checkpoint(weights={f"experts.{index}.w": row for index, row in enumerate(rows)})
        for rows in (values, moved)
    ]
    ckptfmt.report(saves, tmp_path / "page.html")
    page = Page(browser, tmp_path / "page.html")
    assert page.texts("#names .label")[0] == "experts.777.w"
    Select(page["#order"]).select_by_value("name")
    page["#next"].click()
    assert page.texts("#names .label") == [f"experts.{index}.w" for index in range(24, 48)]
    page["#filter"].send_keys(".999.")
    page["#names .label"].click()
    assert page["#tensor-name"].text == "experts.999.w"
    page["#filter"].send_keys("nothing")
    assert page["#shown"].text == "No tensor matches."
    page.check_quiet()


@pytest.mark.parametrize("weights", [{}, {"empty": np.ones(0), "flag": np.array(True)}])
def test_one_checkpoint_with_little_in_it(browser, tmp_path, weights):
    ckptfmt.report(Checkpoint(weights=weights), tmp_path / "page.html")
    page = Page(browser, tmp_path / "page.html")
    assert page.texts(".card strong") == ["none", "no errors"]
    assert "No metric or learning rate was saved." in page["#training"].text
