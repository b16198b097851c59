"""Every link in the manual, and every page that the code names, exists."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SOURCES = "denseloop_ros/**/*.py", "bench/**/*.py", "include/**/*.hpp", "*.txt", "*.xml", "Makefile"


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_manual_links_resolve_to_files_and_headings():
    broken = []
    for page in PAGES:
        links = re.findall(
            r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", page.read_text(encoding="utf-8")
        )
        for name, anchor in links:
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_pages_named_in_code_exist():
    files = (file for pattern in SOURCES for file in ROOT.glob(pattern))
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    named = set(re.findall(r"docs/[\w-]+\.md", text))
    assert named
    assert named <= {f"docs/{page.name}" for page in PAGES}
