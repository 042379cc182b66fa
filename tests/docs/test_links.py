"""Every link in the manual leads to a file and a heading, and every page can be reached."""

import re

from tests.support import REPO

PAGES = sorted([*REPO.glob("*.md"), *REPO.glob("docs/**/*.md"), *REPO.glob("examples/**/*.md")])


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        if "://" not in path:
            yield target, (page.parent / path).resolve() if path else page, anchor


def test_links_lead_somewhere():
    broken = [
        f"{page.relative_to(REPO)}: {target}"
        for page in PAGES
        for target, path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_names_every_page():
    assert not set(REPO.glob("docs/**/*.md")) - {path for _, path, _ in links(REPO / "README.md")}


def test_the_tutorial_and_the_guides_take_under_an_hour_to_read():
    pages = [REPO / "docs/install.md", REPO / "docs/tutorial.md", *REPO.glob("docs/guides/*.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 60 * 150
