import re
import shutil
import string
import subprocess
from pathlib import Path

import pytest

import jaxltl
from jaxltl.reporting.latex import escape_latex, format_latex_table
from jaxltl.reporting.result_tables import build_goals_table
from jaxltl.utils.text_table import Cell, TextTable

ASCII_TEXTS = [*(f"{character}a{character * 2}b" for character in string.punctuation), r"\input{missing}", "!`?`"]
OTHER_TEXTS = ["◇(a ∧ ¬b) → □λ", "Łódź ß é ç", "守", "a\n\nb\x00", "".join(map(chr, range(0xA0, 0x400, 7)))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("R&D_1 50% #2 $x$ {a}", r"R\&D\_1 50\% \#2 \$x\$ \{a\}"),
        (r"\x^~", r"\textbackslash{}x\textasciicircum{}\textasciitilde{}"),
        ("a|b <--> c", r"a\textbar{}b \textless{}\mbox{-}\mbox{-}\textgreater{} c"),
        ("[1]*\n", "{[}1{]}{*} "),
        ("é∧λ守", r"\'{e}$\wedge$$\lambda${[}U+5B88{]}"),
    ],
)
def test_special_characters_are_escaped(text, expected):
    assert escape_latex(text) == expected


def test_every_row_has_the_table_s_separators_and_no_comment():
    table = TextTable([Cell("a&b", "c%d"), "e&"], [(text, Cell(text, text)) for text in ASCII_TEXTS + OTHER_TEXTS])
    source = format_latex_table(table)
    assert source.isascii()
    for line in source.splitlines()[1:]:
        unescaped = re.sub(r"\\.", "", line).removesuffix("%")
        assert (unescaped.count("&"), "%" in unescaped) == (line.endswith((r"\\", "ex]")), False)


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
@pytest.mark.slow
@pytest.mark.parametrize("preamble", ["", r"\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs}"])
def test_tables_compile_and_print_their_text(preamble, tmp_path, skip_figure_rendering):
    if preamble and subprocess.run(["kpsewhich", "lmodern.sty", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs lmodern and booktabs")
    jaxltl.report(Path(__file__).parents[1] / "storage/format-1", out=tmp_path)
    sources = [path.read_text() for path in tmp_path.glob("report-files/*.tex")]
    assert len(sources) == 2
    sources.append(format_latex_table(TextTable(["text"], [[text] for text in ASCII_TEXTS], footnotes=["50% & _"])))
    sources.append(format_latex_table(build_goals_table({"a": jaxltl.Goal(" ".join(OTHER_TEXTS))})))
    wide_table = TextTable(["header"] * 7, [[Cell("0.123", "[0.123, 0.456]")] * 7], footnotes=["A long note."] * 30)
    sources.append(r"\typeout{wide table}" + format_latex_table(wide_table))
    body = "\n\n".join(sources)
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}{preamble}\begin{{document}}{body}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], cwd=tmp_path, check=True)
    assert r"Overfull \hbox" not in (tmp_path / "paper.log").read_text(errors="replace").split("wide table")[1]
    printed = subprocess.run(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, capture_output=True, text=True).stdout
    # OT1 draws some characters, such as the underscore, without a glyph that could be extracted.
    expected_texts = [*ASCII_TEXTS, "F (intruder_in_gap & F goal_reached)"] if preamble else ["%a%%b", "&a&&b"]
    assert [text for text in expected_texts if text not in printed] == []
