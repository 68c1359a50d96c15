import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def write_named_blocks(page):
    """Write each code block whose first line is a file name comment to that file, in the working directory."""
    for content in extract_code_blocks(page, r"\w+"):
        if match := re.match(r"# (\w+\.\w+)\n", content):
            Path(match[1]).write_text(content, encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_named_blocks(page)
    exec(compile("\n".join(extract_code_blocks(page, "python")), str(page), "exec"), {"__name__": __name__})


@pytest.mark.slow
@pytest.mark.expensive
def test_tutorial_commands_print_documented_verdicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "tutorial.md"
    write_named_blocks(page)
    output = ""
    for line in "".join(extract_code_blocks(page, "sh")).splitlines():
        command = [sys.executable, "-m", *shlex.split(line, comments=True)]
        output += subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    # Learned values can depend on the CPU, so only the verdicts are compared.
    verdict_pattern = r"^.*certified on \d+ of \d+ seeds"
    expected_verdicts = re.findall(verdict_pattern, "".join(extract_code_blocks(page, "text")), re.MULTILINE)
    assert expected_verdicts
    assert re.findall(verdict_pattern, output, re.MULTILINE) == expected_verdicts
    for path in re.findall(r"[`{](sweep/[\w./-]+)", page.read_text(encoding="utf-8")):
        assert Path(path).exists()


@pytest.mark.parametrize("index_path", ["README.md", "docs/site/mkdocs.yml"])
def test_index_lists_every_page(index_path):
    index = (ROOT / index_path).read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in index] == []
