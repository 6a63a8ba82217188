"""Makes the table of docs/backends.md from the back ends' declarations. Run this file to rewrite it."""

import re
from pathlib import Path

from sandboxd.backends import choice
from sandboxd.backends.features import Feature

PAGE = Path(__file__).parents[2] / "docs/backends.md"


def table():
    exceptions = [choice.backend_class(name).exceptions for name in choice.NAMES]
    rows = [[feature.value, *(declared.get(feature, "yes") for declared in exceptions)] for feature in Feature]
    head = ["feature", *map(str.capitalize, choice.NAMES)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def updated(page):
    page, count = re.subn(r"^\| feature \|.*\n(\|.*\n)*", lambda _: table(), page, flags=re.MULTILINE)
    assert count == 1, "the page must have one table of features"
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
