"""Uses a report's page in Chromium as a person would. `check_page(path)` is all of it.

The page answers an event before its handler returns, so only a change of size is waited for.
"""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

WIDTHS = (390, 900, 1280)
_PATIENCE_MS = 120_000
_DRAWN = """width => innerWidth === width && [...document.querySelectorAll('.chart')].every(
    chart => chart.layout?.width === chart.clientWidth && chart.querySelector('.xtick'))"""
_FAULTS = """() => {
    fitTables();
    const faults = [], all = (selector, root = document) => [...root.querySelectorAll(selector)];
    const box = element => element.getBoundingClientRect();
    const name = element => `${element.closest('section')?.id}: ${element.textContent.slice(0,40)}`;
    const within = (a, b) => a.left >= b.left - 1 && a.right <= b.right + 1
        && a.top >= b.top - 1 && a.bottom <= b.bottom + 1;
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
    const apart = elements => elements.forEach((a, i) => elements.slice(0, i).forEach(b =>
        overlap(box(a), box(b)) && faults.push(`${name(a)} overlaps ${name(b)}`)));
    const root = document.documentElement;
    if (root.scrollWidth > root.clientWidth) faults.push('the page scrolls sideways');
    apart(all('main > *'));
    for (const section of all('section')) {
        for (const part of all('p, li, td, dd, pre, summary, button, .bar, .chart', section)) {
            const spills = part.scrollWidth > part.clientWidth + 1;
            if (spills || !within(box(part), box(section))) faults.push(`${name(part)} is cut off`);
        }
    }
    for (const chart of all('.chart')) {
        const labels = all('svg text', chart).filter(label => label.textContent);
        apart(labels);
        for (const label of labels) {
            if (!within(box(label), box(chart))) faults.push(`${name(label)} is cut off`);
        }
        if (!all('.ytick', chart).length) faults.push(`${chart.id} has an empty axis`);
    }
    const ids = all('main [id]:not(svg *)').map(element => element.id);
    if (new Set(ids).size < ids.length) faults.push('two elements share an id');
    return faults;
}"""


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        yield browser
        browser.close()


@contextmanager
def opened(browser, path, width, **device):
    """The page, once it is drawn. It must raise no error and ask for no other file."""
    page = browser.new_page(offline=True, viewport={"width": width, "height": 800}, **device)
    page.set_default_timeout(_PATIENCE_MS)
    url, problems = path.resolve().as_uri(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url == url or problems.append(request))
    try:
        page.goto(url)
        assert problems == [], problems
        page.wait_for_function(_DRAWN, arg=width)
        yield page
        assert problems == [], problems
    finally:
        page.close()


def check_page(path):
    """For the page of a run that has finished requests."""
    with chromium() as browser:
        check_in(browser, path)


def check_in(browser, path):
    with opened(browser, path, WIDTHS[0], has_touch=True) as page:
        check_touch(page)
        check_keyboard(page)
        for width in WIDTHS:
            check_layout(page, width)
        assert "`" not in "".join(page.locator("#slowest, #engine, #requests").all_inner_texts())


def check_layout(page, width):
    """With every fold open, nothing is cut off and nothing overlaps."""
    page.set_viewport_size({"width": width, "height": 800})
    page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    page.wait_for_function(_DRAWN, arg=width)
    faults = page.evaluate(_FAULTS)
    assert faults == [], f"At {width} px: {faults}"


def highest_dot(page, chart):
    return page.locator(chart).evaluate(
        """chart => {
            chart.scrollIntoView({block: 'center'});
            const boxes = [...chart.querySelectorAll('.point')].map(d => d.getBoundingClientRect());
            const centres = boxes.map(box => [box.x + box.width / 2, box.y + box.height / 2]);
            return centres.sort((a, b) => a[1] - b[1])[0];
        }"""
    )


def shown_period(page):
    """It must be the same on every timeline."""
    charts = page.locator("#timeline .chart")
    (period,) = set(map(tuple, charts.evaluate_all("all => all.map(c => c.layout.xaxis.range)")))
    return period


def _tooltip(page):
    assert page.is_visible("#tooltip"), "No tooltip shows"
    box = page.locator("#tooltip").bounding_box()
    assert 0 <= box["x"] <= page.viewport_size["width"] - box["width"], box
    return page.inner_text("#tooltip")


def _bands(page):
    return page.locator("#timeline .shapelayer path").count()


def check_touch(page):
    x, y = highest_dot(page, "#forwards")
    page.touchscreen.tap(x + 3, y - 8)
    assert " forward\n" in _tooltip(page)
    start, end = shown_period(page)
    page.tap("#zoom [name=in]")
    first, last = shown_period(page)
    assert last - first < (end - start) / 2
    assert " forward\n" in _tooltip(page)
    page.locator(".request button").first.tap()
    assert _bands(page) == page.locator("#timeline .chart").count()
    page.locator(".request button").first.tap()
    assert (_bands(page), shown_period(page)) == (0, (start, end))
    assert not page.is_visible("#tooltip")


def check_keyboard(page):
    press, (start, end) = page.keyboard.press, shown_period(page)
    page.locator("#zoom button").last.focus()
    press("Tab")
    highest = _tooltip(page)
    press("ArrowDown")
    assert _tooltip(page) != highest
    press("ArrowUp")
    press("+")
    first, last = shown_period(page)
    assert last - first < (end - start) / 2
    assert _tooltip(page) == highest
    press("0")
    press("Home")
    earliest = _tooltip(page)
    press("ArrowRight")
    assert _tooltip(page) != earliest
    press("ArrowLeft")
    assert _tooltip(page) == earliest
    press("Escape")
    assert not page.is_visible("#tooltip")
    for bands in (page.locator("#timeline .chart").count(), 0):
        page.locator(".request button").first.press("Enter")
        assert _bands(page) == bands
