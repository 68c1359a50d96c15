"""Tables as LaTeX. The output is ASCII, needs no package, and compiles with the OT1 and T1 font encodings."""

import re
import string
import unicodedata

from jaxltl.utils.text_table import TextTable

_MAX_UNWRAPPED_LENGTH = 40
_RULE_FALLBACKS = "".join(rf"\providecommand{{\{rule}rule}}{{\hline}}" for rule in ("top", "mid", "bottom")) + "%"
_FITTING_LINES = [
    r"\sbox0{\tablebody}%",
    r"\ifdim\wd0>\linewidth\setlength{\tabcolsep}{3pt}\sbox0{\tablebody}\fi",
    r"\ifdim\wd0>\linewidth\footnotesize\sbox0{\tablebody}\fi",
    r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\tablebody}}%",
    r"\else\scriptsize\let\scriptsize\tiny\sbox0{\tablebody}\fi\fi",
]
"""Typeset the table in box 0. While it exceeds the line, reduce its spacing, then its font, and then scale it."""

_TEXT_COMMANDS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # After `\\`, these would start its argument.
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",  # OT1 has a straight double quote only in the typewriter font.
    "\N{EN DASH}": r"\textendash{}",
    "\N{EM DASH}": r"\textemdash{}",
    **{
        letter: f"\\{command}{{}}"
        for letter, command in zip("ßæÆœŒøØłŁ", ["ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L"], strict=True)
    },
}
_MATH_COMMANDS = (
    {
        character: command
        for characters, command in {
            "≤": r"\leq",
            "≥": r"\geq",
            "¬": r"\neg",
            "∧": r"\wedge",
            "\N{LOGICAL OR}": r"\vee",
            "⊕": r"\oplus",
            "→⟶": r"\rightarrow",
            "⇒⟹": r"\Rightarrow",
            "↔⟷": r"\leftrightarrow",
            "⇔⟺": r"\Leftrightarrow",
            "\N{DOWN TACK}": r"\top",
            "⊥": r"\bot",
            "○◯": r"\bigcirc",
            "●": r"\bullet",
            "◇◊♢⋄": r"\diamondsuit",
            "□◻☐": r"\rlap{$\sqcap$}{\sqcup}",  # `\Box` needs a package.
            "\N{MULTIPLICATION SIGN}": r"\times",
            "±": r"\pm",
        }.items()
        for character in characters
    }
    | {
        letter: "\\" + (str.capitalize if letter.isupper() else str.lower)(name.replace("LAMDA", "LAMBDA"))
        for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
        for name in unicodedata.name(letter).split()[-1:]
    }
)
_ACCENT_COMMANDS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def escape_latex(text: str) -> str:
    """Return LaTeX that prints `text` literally. A character that LaTeX lacks prints as its code point."""
    escaped = "".join(map(_escape_character, unicodedata.normalize("NFC", text)))
    # A box prevents the ligatures `--` and `,,`, and a line break inside an arrow.
    return re.sub(r"-(?=-|\\textgreater)|,(?=,)", r"\\mbox{\g<0>}", escaped)


def _escape_character(character: str) -> str:
    if character.isspace():
        return " "
    if character in _TEXT_COMMANDS:
        return _TEXT_COMMANDS[character]
    if character in _MATH_COMMANDS:
        return f"${_MATH_COMMANDS[character]}$"
    if character.isascii() and character.isprintable():
        return character
    letter, *accents = list(unicodedata.normalize("NFKD", character))
    if letter in string.ascii_letters and not accents:
        return letter
    if letter in string.ascii_letters and len(accents) == 1 and accents[0] in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def format_latex_table(table: TextTable) -> str:
    """Return `table` as a `tabular` that fits the line width, above its footnotes. It uses booktabs if loaded."""
    headers, *rows = table.cells
    long_columns = {index for row in rows for index, cell in enumerate(row) if len(cell.text) > _MAX_UNWRAPPED_LENGTH}
    alignments = [
        rf"p{{{0.5 / len(long_columns):.2f}\linewidth}}"
        if index in long_columns
        else "lr"[index >= table.label_column_count]
        for index in range(len(headers))
    ]
    lines = [
        _RULE_FALLBACKS,
        r"\begingroup\def\tablebody{%",
        rf"\begin{{tabular}}{{{''.join(alignments)}}}",
        r"\toprule",
    ]
    for row in (headers, *rows):
        lines.append(" & ".join(escape_latex(cell.text) for cell in row) + r" \\")
        if any(cell.detail for cell in row):
            details = (rf"{{\scriptsize {escape_latex(cell.detail)}}}" * bool(cell.detail) for cell in row)
            lines[-1] += "[-0.4ex]"
            lines.append(" & ".join(details) + r" \\")
        if row is headers:
            lines.append(r"\midrule")
    lines += [r"\bottomrule", r"\end{tabular}}%", *_FITTING_LINES, r"\noindent\parbox{\wd0}{\usebox0\par"]
    if table.footnotes:
        lines.append(rf"\smallskip\scriptsize\raggedright {escape_latex(' '.join(table.footnotes))}\par")
    return "\n".join([*lines, r"}\endgroup", ""])
