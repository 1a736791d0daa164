"""The page in a real browser."""

import shutil

import pytest

from calinet_peft.report.text import printable

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "microsoft-edge")
FACTS = ".listing:has(.facts)"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip(f"no browser is on PATH: install one of {', '.join(BROWSERS)}")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def show(browser, tmp_path):
    """Open a result's page. The test fails if the page logs anything, or asks for any other file."""
    path, requests, complaints, pages = tmp_path / "report.html", set(), [], []

    def open_page(result, command=None, **options):
        result.save_html(path, overwrite=True, command=command)
        page = browser.new_page(offline=True, **options)
        page.set_default_timeout(120_000)
        page.on("request", lambda request: requests.add(request.url))
        page.on("console", complaints.append)
        page.on("pageerror", complaints.append)
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert (requests, complaints) == ({path.as_uri()}, [])


def subjects(page):
    return page.locator(".facts tbody th").all_text_contents()


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_search_filter_and_sort(show, made):
    page = show(made.mixed(), "calinet calibrate tiny/model 'my facts.csv'")
    assert page.inner_text("h1").startswith("The checks failed: only 2 of 6 facts hold")
    assert subjects(page) == ["Worse", "Wrong", "Unspelled", "Partly", "São Tomé", "Stayed"]
    assert page.get_by_text("Wording 2 about Partly").is_visible()
    assert page.get_by_text("Elsewhere 0 is [Y].").is_visible()
    assert page.inner_text("pre") == "calinet calibrate tiny/model 'my facts.csv'"
    assert page.locator(".settings td").all_text_contents() == ["tiny/model", "7", "float32"]

    by_cka = page.locator(FACTS).get_by_role("button", name="CKA after")
    by_cka.click()
    assert subjects(page) == ["Wrong", "Partly", "São Tomé", "Stayed", "Worse", "Unspelled"]
    by_cka.click()
    assert subjects(page) == ["Worse", "Stayed", "São Tomé", "Partly", "Wrong", "Unspelled"]
    assert page.inner_text("[aria-sort=descending]") == "CKA after"

    page.get_by_label("Search facts").fill("MASCOT sao")
    assert subjects(page) == ["São Tomé"]
    page.select_option("select", label="Got worse (1)")
    assert (subjects(page), page.inner_text(f"{FACTS} [role=status]")) == ([], "No facts match")
    page.get_by_label("Search facts").fill("")
    assert subjects(page) == ["Worse"]


def test_the_keyboard_is_enough(show, made):
    page = show(made.mixed())

    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    tab_to("input")
    page.keyboard.type("corrected")
    tab_to("th:nth-child(2) button")
    page.keyboard.press("Enter")
    assert (subjects(page), page.inner_text("[aria-sort]")) == (["São Tomé"], "Subject")
    assert not page.get_by_text("Wording 1 about São Tomé").is_visible()
    tab_to("summary")
    page.keyboard.press("Space")
    assert page.get_by_text("Wording 1 about São Tomé").is_visible()
    tab_to(".pager button:last-of-type")
    page.keyboard.press("Enter")
    assert page.get_by_text("Elsewhere 29 is [Y].").is_visible()


def test_text_stays_text_at_any_width(show, made):
    page = show(made.hostile(), made.hostile_texts[0])
    assert page.evaluate("[window.ran ?? false, document.scripts.length, document.images.length]") == [False, 1, 0]
    assert page.title() == f"Calibration of {made.hostile().model_name}"
    expected = list(map(printable, made.hostile_texts))
    assert subjects(page)[-len(expected) :] == expected
    assert not {"\x1b", "\u202e"} & set(page.content())
    page.click("details.table summary")
    for width in (1280, 900, 320):
        page.set_viewport_size({"width": width, "height": 800})
        assert not overflows(page), width


def test_the_page_of_a_users_tests(show, made):
    page = show(made.hostile_tests(), made.hostile_texts[0], viewport={"width": 320, "height": 700})
    assert page.inner_text("h1") == "6 of 7 tests failed."
    assert page.evaluate("[window.ran ?? false, document.scripts.length, document.images.length]") == [False, 0, 0]
    passing, *failing = map(printable, made.hostile_texts)
    assert page.locator(".reply").all_text_contents() == [*failing, passing]
    assert not overflows(page)


def test_on_a_phone_without_scripts(show, made):
    result = made.assessment(*((f"Town {i}", 2.0, i < 29) for i in range(30)))
    page = show(result, java_script_enabled=False, viewport={"width": 360, "height": 700})
    assert subjects(page)[:2] == ["Town 29", "Town 0"]
    assert "the first 25 of 30 facts" in page.inner_text("main")
    assert not page.locator("input").is_visible()
    box = page.locator(".facts .rank").first.bounding_box()
    assert box["x"] + box["width"] <= 360


def test_ten_thousand_facts(show, made):
    page = show(made.large(10_000))
    assert subjects(page) == [f"Company {i}" for i in range(99, 2500, 100)]
    assert page.evaluate("document.querySelectorAll('*').length") < 5000
    page.locator(FACTS).get_by_role("button", name="Next").click()
    assert page.inner_text(f"{FACTS} [role=status]") == "Rows 26 to 50 of 10,000"

    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert (len(subjects(page)), page.inner_text(f"{FACTS} [role=status]")) == (500, "Rows 1 to 500 of 10,000")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert subjects(page)[0] == "Company 2599"

    for _ in range(2):
        page.get_by_role("button", name="Subject").click()
    assert subjects(page)[:2] == ["Company 9999", "Company 9998"]
    page.get_by_label("Search facts").fill("company 7654")
    assert subjects(page) == ["Company 7654"]


def test_a_notebook_keeps_its_own_styles(show, made):
    page = show(made.mixed())
    own = '<h3>a</h3><p class="good muted">b</p><table class="facts"><tr><td class="yes">c</td></tr></table><pre></pre>'
    page.set_content(f'<div id="own">{own}</div><div id="cell"></div>')
    styles = """() => [document.body, ...document.querySelectorAll("#own *")].map((element) => {
        const style = getComputedStyle(element);
        return [...style].filter((name) => !/height|block-size|origin/.test(name)).map((name) => style[name]);
    })"""
    before = page.evaluate(styles)
    page.evaluate("html => { cell.innerHTML = html }", made.hostile()._repr_html_())
    assert page.evaluate(styles) == before
    assert page.locator("#cell :is(script, img, [id])").count() == 0
    assert page.inner_text("#cell h3").startswith("The checks failed: only 7 of 14 facts hold")
