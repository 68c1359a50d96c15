"""Operator notation and precedence, and the location and hint of syntax errors."""

import contextlib
import random

import pytest
from ltlf_oracle import format_formula_tree, sample_formula_tree

from jaxltl import Monitor, UsageError, formula_atoms
from jaxltl.ltlf.parser import parse
from jaxltl.ltlf.tokens import FormulaSyntaxError


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("a -> b -> c", "a -> (b -> c)"),
        ("a R b U c", "a R (b U c)"),
        ("a U b R c", "a U (b R c)"),
        ("a | b & c U d", "a | (b & (c U d))"),
        ("a -> b <-> c | d ^ e", "(a -> b) <-> ((c | d) ^ e)"),
        ("!a U F b & G c", "((!a) U (F b)) & (G c)"),
        ("~a && b || c", "!a & b | c"),
        ("not a and b or c xor d", "!a & b | c ^ d"),
        ("□(¬a ∧ b → ◇c ∨ ○d) ↔ ⊤", "G(!a & b -> F c | X d) <-> true"),  # noqa: RUF001
        ("[](a => <>b) /\\ (a V b \\/ 0)", "G(a -> F b) & (a R b | false)"),
        (r"$\Box(\neg a \lor \Diamond b) \land a\,\mathcal{U}\,\mathit{key}$", "G(!a | F b) & a U key"),
        ("\N{MATHEMATICAL BOLD CAPITAL G} a \N{MATHEMATICAL SCRIPT CAPITAL U} b", "G a U b"),
        ("FX[!]G(a\N{COMBINING OVERLINE} U \N{CIRCLED LATIN CAPITAL LETTER X}b)", "F X G(!a U X b)"),
        (r"\G (a \limplies \StrongX b \mathbin{\mathsf{U}} c)", "G(a -> X b U c)"),
        ("G[a -> F[b]]", "G(a -> F b)"),
        ("GF a & XXG(b) & GWX!c", "G F a & X X G b & G WX !c"),
        ("X[!] a & WX b", "X a & WX b"),
        ("tt U ff | True | FALSE", "true U false | true | false"),
        ("F(a & last)", "F(a & WX false)"),
        ("X[2] a & WX[2] a", "(X[2] a) & (WX[2] a)"),
        ("X[2!] a & X[!] b", "X[2] a & X b"),
        ("G[0..1] a | F[0, 0] b", "(G[0:1] a) | (F[0:0] b)"),
        ("\ufeffF\u00a0a\r\n\t& b", "F a & b"),
    ],
)
def test_notation_and_precedence(text, expected_text):
    assert parse(text) == parse(expected_text)


@pytest.mark.parametrize(
    "name", ["endzone", "last_room", "true_goal", "false_alarm", "A", "keyPicked", "Red", "Wall", "_x1", "tür", "nota"]
)
def test_identifiers_parse_as_atoms(name):
    assert formula_atoms(f"F({name})") == (name,)


def test_quoted_names_parse_as_atoms():
    assert formula_atoms('"x > 3" U "Goal" & "last" & b') == ("Goal", "b", "last", "x > 3")


@pytest.mark.parametrize(
    ("text", "column", "hint"),
    [
        ("", 1, "expected an atom"),
        ("a & ", 5, "found the end"),
        ("F (a & b", 9, "expected an operator or ')'"),
        ("(a]", 3, "')'"),
        ("a b", 3, "expected an operator"),
        ("a)", 2, "found ')'"),
        ("goalR(a)", 6, "'goalR' is an atom"),
        ("F Goal", 3, """'G oal' for the operator or '"Goal"'"""),
        ("GFa", 1, "'GF a'"),
        ("F R", 3, '"R"'),
        ("F end", 3, "'last'"),
        ("F at-goal", 5, "double quotes"),
        ("F x > 3", 5, '"x > 3"'),
        ('F "a', 3, "closing quote"),
        ("F 2nd", 3, '"2nd"'),
        ("G(b -> once(a))", 12, "write 'once' as 'O'"),
        ("F b & O a", 7, "evaluated on the first step"),
        ('G("O" a)', 7, "expected an operator"),
        ("F a, G b", 4, "join the parts"),
        ("F room#2", 7, "double quotes"),
        ("F a /* b", 5, "a comment is"),
        ("a W[1:3] b", 3, "must start at 0"),
        ("(a) until b", 5, "write 'until' as 'U'"),
        ("eventually(a)", 11, "write 'eventually' as 'F'"),
        ("<a;b>tt", 1, "LDLf"),
        ("{a;b}[]-> c", 1, "not LTLf"),
        ("X[!] a & X b", 10, "'WX' (weak)"),
        ("F[5:2] a", 2, "smaller number first"),
        ("a M[0:3] b", 4, "take bounds"),
        (r"a \until b", 3, "LaTeX"),
    ],
)
def test_syntax_error_reports_column_and_hint(text, column, hint):
    with pytest.raises(FormulaSyntaxError) as error_info:
        parse(text)
    message, excerpt, caret = str(error_info.value).split("\n")
    assert f"column {column}:" in message
    assert hint in message
    assert excerpt == f"  {text}"
    assert caret.index("^") == column + 1


def test_multiline_syntax_error_reports_line():
    with pytest.raises(FormulaSyntaxError, match="line 2, column 5"):
        parse("F a\n& G )")


def test_non_string_formula_is_rejected():
    with pytest.raises(UsageError, match="expected a string"):
        Monitor.from_formula(["F a", "G b"])


def test_fuzzed_text_compiles_or_raises_syntax_error():
    rng = random.Random(0)
    fragments = [
        *'abFGXURWM!&|()[]{}<>-="\\ 019:,.$\n\0¬□²é\ud800',
        "WX",
        "X[!]",
        "[0:2]",
        "[3]",
        "end",
        "\\mathrm{",
        "->",
    ]
    compiled_count = 0
    for _ in range(4000):
        text = list(format_formula_tree(sample_formula_tree(rng, rng.randint(0, 4))))
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(text) + 1)
            text[index : index + rng.randint(0, 2)] = rng.choices(fragments, k=rng.randint(0, 2))
        with contextlib.suppress(FormulaSyntaxError):
            compiled_count += Monitor.from_formula("".join(text)).num_states > 0
    assert 100 < compiled_count < 3000


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("comment", [" # reach", " // reach"])
def test_comment_ends_at_every_line_ending(comment, line_ending):
    monitor = Monitor.from_formula(f"F goal{comment}{line_ending}& G !crash")
    assert monitor.accepts([{"goal"}])
    assert not monitor.accepts([{"goal", "crash"}])
