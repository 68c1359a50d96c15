"""Build the manual as a static site with Zensical. A broken link or an undescribed setting fails the build.

The site has the repository's layout, so one relative link works both there and in a Markdown viewer.
"""

import argparse
import html
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import latex2mathml.converter
from references import format_reference_pages

SITE_SOURCE_DIRECTORY = Path(__file__).resolve().parent
ROOT = SITE_SOURCE_DIRECTORY.parents[1]
PAGE_PATTERNS = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/*.md", "examples/*.md")
LINK_PATTERN = re.compile(r"\]\((?!https?:)([^)#\s]+)")
EQUATION_PATTERN = re.compile(r'(?<=class="arithmatex">)\\([(\[])(.*?)\\[)\]](?=</)', re.DOTALL)
LANGUAGES = {".py": "python", ".toml": "toml", "": "text"}
"""A linked file with one of these suffixes becomes a page that lists it. Any other is copied."""


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def link_reference_pages(markdown: str) -> str:
    """Redirect each link to a section of `docs/reference.md` to the generated page that the section describes."""
    return re.sub(r"reference\.md#(commands|settings|api)\b", r"reference/\1.md", markdown)


def copy_page(page: Path, content_directory: Path) -> None:
    """Copy `page` and the files that it links to. A link to a source file is redirected to its listing."""

    def copy_link_target(link: re.Match[str]) -> str:
        target = (page.parent / link[1]).resolve()
        if not target.is_file():
            sys.exit(f"{page.relative_to(ROOT)} links to {link[1]}, which is not a file")
        name = target.relative_to(ROOT).as_posix()
        if target.suffix in LANGUAGES:
            listing = f"# {name}\n\n````{LANGUAGES[target.suffix]}\n{target.read_text('utf-8')}````\n"
            write_file(content_directory / f"{name}.md", listing.encode())
            return f"{link[0]}.md"
        if target.suffix != ".md":
            write_file(content_directory / name, target.read_bytes())
        return link[0]

    markdown = LINK_PATTERN.sub(copy_link_target, page.read_text("utf-8"))
    write_file(content_directory / page.relative_to(ROOT), link_reference_pages(markdown).encode())


def convert_equations(page_html: str) -> str:
    """Replace the LaTeX that `pymdownx.arithmatex` marked by MathML, which needs no script from another host."""
    return EQUATION_PATTERN.sub(
        lambda match: latex2mathml.converter.convert(
            html.unescape(match[2]), display="inline" if match[1] == "(" else "block"
        ),
        page_html,
    )


def build_site(project_directory: Path) -> Path:
    """Build the site in the empty `project_directory`, and return the directory of its HTML files."""
    content_directory, site_directory = project_directory / "content", project_directory / "site"
    for pattern in PAGE_PATTERNS:
        for page in ROOT.glob(pattern):
            copy_page(page, content_directory)
    for name, markdown in format_reference_pages().items():
        write_file(content_directory / "docs" / "reference" / f"{name}.md", markdown.encode())
    shutil.copy(SITE_SOURCE_DIRECTORY / "style.css", content_directory)
    for name in ("mkdocs.yml", "docstrings.py"):
        shutil.copy(SITE_SOURCE_DIRECTORY / name, project_directory)

    if exit_status := subprocess.call([sys.executable, "-m", "zensical", "build", "--strict"], cwd=project_directory):
        sys.exit(exit_status)
    for path in site_directory.rglob("*.html"):
        path.write_text(convert_equations(path.read_text("utf-8")), "utf-8")
    return site_directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "site", metavar="DIR", help="the output directory (site)")
    output_directory = parser.parse_args().out
    with tempfile.TemporaryDirectory() as project_directory:
        shutil.copytree(build_site(Path(project_directory)), output_directory, dirs_exist_ok=True)
    print(f"Wrote {output_directory / 'index.html'}")


if __name__ == "__main__":
    main()
