"""Filling in the New job form."""

import io
import json
import re

import numpy as np
from playwright.sync_api import expect

from tests.product.browsing import press


def request_of(page):
    """What Start would send."""
    return json.loads(re.search(r"-d '(.*)'$", page.locator("#goal pre").inner_text())[1])


def refusal(page):
    press(page, "Start")
    return page.locator("#goal").get_by_role("alert")


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def arrays(name, classes, channels=3):
    images = np.zeros((4 * classes, 12, 12, channels), np.uint8)
    np.savez(content := io.BytesIO(), x=images, y=np.arange(len(images)) % classes)
    return file(name, content.getvalue())


def upload(card, given):
    card.get_by_label("Choose a file").set_input_files(given)
    press(card, "Upload")


def open_form(page, uploads):
    page.goto("/#/?model={model}&dataset={dataset}".format(**uploads))
    expect(page.locator(".chosen .badge")).to_have_text(["ready", "ready"])
