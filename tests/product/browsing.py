"""What the tests in Chromium share."""

from contextlib import contextmanager

from playwright.sync_api import expect

PATIENCE = 120_000
expect.set_options(timeout=PATIENCE)


@contextmanager
def visiting(browser, url, refusals=(), **options):
    """A page that must fetch only from `url`, and log no error but the `refusals`.

    Each is a status, or Chromium's name for a network's failure.
    """
    errors, requests = [], []
    with browser.new_context(base_url=url, **options) as context:
        context.set_default_timeout(PATIENCE)
        context.on("console", lambda line: line.type == "error" and errors.append(line.text))
        context.on("weberror", lambda error: errors.append(str(error.error)))
        context.on("request", lambda request: requests.append(request.url))
        yield context.new_page()
    allowed = [f"status of {each}" if isinstance(each, int) else each for each in refusals]
    assert [error for error in errors if not any(each in error for each in allowed)] == []
    assert [each for each in requests if not each.startswith((url, "blob:", "data:"))] == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


def saved(page, name):
    with page.expect_download() as download:
        press(page, name)
    return download.value.path().read_bytes()


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def confirming(page, name, *, agree=True):
    """Press a button that asks first, and give its question."""
    asked = []

    def answer(dialog):
        asked.append(dialog.message)
        dialog.accept() if agree else dialog.dismiss()

    page.once("dialog", answer)
    with page.expect_event("dialog"):
        press(page, name)
    return asked[0]


def rename(page, name):
    page.once("dialog", lambda dialog: dialog.accept(name))
    press(page, "Rename")
    expect(page.locator("h1")).to_have_text(name)
