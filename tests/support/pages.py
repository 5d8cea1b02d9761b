"""The code blocks of the manual's pages."""

import re

from tests.support.project import ROOT


def blocks(page):
    """Each fenced block of a Markdown file, as its language and its text."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
