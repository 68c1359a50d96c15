"""Recognition of specification languages that are not supported, so that an error can name them."""

import re
from typing import NamedTuple

from jaxltl.ltlf.comments import blank_comments, mask_quoted_names
from jaxltl.ltlf.tokens import make_syntax_error


class _Notation(NamedTuple):
    name: str
    pattern: str
    remedy: str


_USE_HOA = "convert it to a deterministic automaton in the HOA format"
_INTERVAL = r"(?:\b[FGUOHS]|\balways|\beventually|\buntil|\balw|\bev|[□◇]|<>|\[\])_?\s?\{?[\[(]"

# The first match wins, so whole file formats precede the logics that they may embed.
_NOTATIONS = (
    _Notation("a SPIN or Spot never claim", r"\bnever\s*+(?:\w++\s*+)?\{", f"{_USE_HOA}, as with 'autfilt -D -S'"),
    _Notation("Promela (SPIN)", r"\bltl\s*+(?:\w++\s*+)?\{|\bproctype\b", "keep only the formula inside 'ltl { }'"),
    _Notation("TLSF", r"\b(?:INFO|MAIN|GUARANTEES?)\s*+\{", "convert it to a formula, as with 'syfco -f ltlxba-fin'"),
    _Notation("MONA's output", r"\bDFA for formula with free variables", _USE_HOA),
    _Notation("MONA (WS1S, M2L)", r"\b(?:m2l-str|ws[12]s)\s*+;|\b(?:var|ex|all)[012] ++[\w$]", "write an LTLf formula"),
    _Notation(
        "SMV (NuSMV, nuXmv)",
        r"\b(?:MODULE|LTLSPEC|CTLSPEC|INVARSPEC|PSLSPEC|SPEC) ",
        "keep only the formula after LTLSPEC",
    ),
    _Notation(
        "a reward machine",
        r"RewardFunction\(|^ *+\( *+\d++ *+, *+\d++ *+, *+'|\bREWARD_MACHINE\b",
        f"a goal is met or not, and has no rewards on its edges; write the task as a formula, or {_USE_HOA}",
    ),
    _Notation("a Graphviz (DOT) graph", r"\bdigraph\b[^{\n]{0,80}\{", _USE_HOA),
    _Notation("XML", r"\A\s*+<(?:\?xml|model\b|structure\b)", "export a Declare model as .decl, an automaton as HOA"),
    _Notation("JSON", r'\A\s*+(?:\[\s*+)?\{\s*+"++\s*+:', "give the formula itself, or an automaton in the HOA format"),
    _Notation("PDDL", r"\(\s*+(?:define\s*+\(|:goal\b|:constraints\b|sometime\b)", "write an LTLf formula"),
    _Notation("a partition file (Syft, Lydia)", r"^\.(?:in|out)puts\b", "give the file that has the formula"),
    _Notation(
        "a PRISM model",
        r"^ *+(?:dtmc|ctmc|mdp|smg|csg|endmodule) *+$",
        "give a property; the dynamics come from the environment",
    ),
    _Notation(
        "a PRISM filter or multi-objective query", r"\b(?:filter|multi)\s*+\(", "give one property, P>=q [ ... ]"
    ),
    _Notation("ATL", r"<<[\w ,]*+>>|⟨⟨|⟪", "use a coalition query, as in '<<robot>>Pmax=? [ F goal ]'"),
    _Notation("HyperLTL", r"(?:\b(?i:forall|exists) |[∀∃]) *+\w++ *+\.", "a goal describes one trace"),
    _Notation("the mu-calculus", r"(?:\b[mn]u |[μν]) *+\w++ *+\.", "write an LTLf formula"),
    _Notation(
        "CTL",
        r"\b(?:[AE][FGX])+(?: *+[(!\[]| ++(?!(?:[URWM]|and|or)\b)[\w\"])|\b[AE] *+(?:[\[(]|<>|[FGX]\b)",
        "a goal describes one trace, so remove the path quantifiers A and E",
    ),
    _Notation(
        "a SystemVerilog assertion or PSL",
        r"\|[-=]>|##\d|\bassert property\b|\[\*\d*+\]|\{[^{};\n]{1,80};[^{}\n]{1,80}\}",
        "write the sequence a;b as 'a & X b'",
    ),
    _Notation(
        "LDLf",
        r"(?<![<-])<(?![-=>])[\w !&|;*+?()\"]{1,200}> *+[(<\[!]*+ *+(?!\d)[\w\"]"
        r"|\[[^\[\]\n]{0,200}[;*?][^\[\]\n]{0,200}\]",
        "write the sequence a;b as 'a & X b', or pass flloat's automaton to Monitor.from_flloat",
    ),
    _Notation(
        "STL or MTL",
        _INTERVAL
        + r"(?: *+\d++\.\d| *+\d++ *+[,:] *+(?:\d++\.\d|\d++\)|inf|∞)|[\d ,:]++\][^\n]{0,80}?\w *+[<>]=? *+-?\d)",
        "time is in whole steps, as in F[0:5], and each comparison must be an atom of the environment",
    ),
)
_PRISM_BOUND = re.compile(r"\b[FGUWR] *+(?:[<>]=?|=) *+\d")
# Some patterns scan ahead from every position, so only the start of a long text is examined.
_MAX_EXAMINED_LENGTH = 20_000


def check_notation(text: str) -> None:
    """Raise a `FormulaSyntaxError` that names the notation of `text`, which failed to parse, if it is recognized."""
    code = mask_quoted_names(blank_comments(text[:_MAX_EXAMINED_LENGTH]))
    for name, pattern, remedy in _NOTATIONS:
        if match := re.search(pattern, code, re.MULTILINE):
            raise make_syntax_error(text, match.start(), f"this looks like {name}, not LTLf; {remedy}") from None
    if match := _PRISM_BOUND.search(code):
        message = "this step bound is PRISM syntax; give the whole property, P>=q [ ... ], or an interval such as [0:5]"
        raise make_syntax_error(text, match.start(), message) from None
