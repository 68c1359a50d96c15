"""Goal files of each kind, and the errors that name an unsupported notation."""

import re

import pytest

from jaxltl import Goal, Monitor, UsageError

FILES = {
    "goal.ltlf": "# Café rules\n% no door\n(!door // before\n  W key) /* and\n then */ & F door;\n",
    "goal.props": '// PRISM\nconst double p = 0.5;\n"order": P>=p [ (!"door" W "key") & (F "door") ]\n',
    "goal.decl": "# RuM\nactivity key\nactivity door\n\nPrecedence[key, door] | | |\nExistence[door] | |\n",
    "goal.hoa": 'HOA: v1\nStart: 0\nAP: 2 "key" "door"\nAcceptance: 1 Inf(0)\n--BODY--\n/* Café */\nState: 0\n'
    "[!0&!1] 0\n[0&!1] 1\n[0&1] 2\nState: 1\n[!1] 1\n[1] 2\nState: 2 {0}\n[t] 2\n--END--\n",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("cp1252", "\r")])
def test_file_gives_monitor_of_formula(tmp_path, name, encoding, newline):
    path = tmp_path / name
    path.write_text(FILES[name], encoding=encoding, newline=newline)
    expected = Monitor.from_formula("!door W key & F door").numbering_fingerprint()
    for source in (path, str(path), FILES[name]):
        assert Monitor.from_formula(source).numbering_fingerprint() == expected
        assert Goal.parse(source).compile().numbering_fingerprint() == expected


def test_upper_bound_in_file_negates_formula(tmp_path):
    (path := tmp_path / "goal").write_text('P[ F "lava  # 2" # hot\n] < 0.25 # rarely')
    assert Goal.parse(path) == Goal('!(F "lava  # 2")', 0.75, strict=True)
    assert Monitor.from_formula(path).formula == '!(F "lava  # 2")'
    with pytest.raises(UsageError, match="has a probability operator"):
        Goal(path, 0.9)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"# only a comment\n", "has no goal"),
        ("F a".encode("utf-16"), "not UTF-8"),
        ('F "tür"'.encode("cp1252"), "not UTF-8"),
        (b"# first\nF a\nG b\n", "line 3, column 1: expected an operator, found 'G'; a goal is one formula"),
        (b"goal.ltlf", "unexpected '.'"),
        pytest.param(b" " * 2**20 + b"a", "limit of 1,048,576 characters", id="size"),
    ],
)
def test_file_error_names_path_and_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "goal.ltlf").write_bytes(content)
    with pytest.raises(UsageError, match=f"goal.ltlf: .*{re.escape(message)}"):
        Goal.parse(tmp_path / "goal.ltlf")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("<true*>(a & <b>tt)", "LDLf"),
        ("[true*](<a>tt -> <true*><b>tt)", "LDLf"),
        ("<(a;b)*>end", "LDLf"),
        ("AG (request -> AF reply)", "CTL"),
        ("EF goal", "CTL"),
        ("E [ a U b ]", "CTL"),
        ("A[] not deadlock", "CTL"),
        ("G[0,5] (speed < 3)", "STL"),
        ("always[0:5](x >= 0.5)", "STL"),
        ("F[0.5,2] a", "STL"),
        ("never { /* F a */\nT0_init:\n  if\n  :: (a) -> goto accept_all\n  fi;\n}", "never claim"),
        ("ltl safe { [] !crash }", "Promela"),
        ("m2l-str;\nvar2 A, B;\nex1 x: x in A;", "MONA"),
        ("DFA for formula with free variables: A\nInitial state: 0", "MONA's output"),
        ('INFO {\n  TITLE: "x"\n}\nMAIN { GUARANTEES { G a; } }', "TLSF"),
        ("0 # initial state\n[1] # terminal state\n(0,1,'a',ConstantRewardFunction(1))", "reward machine"),
        ("-- spec\nLTLSPEC G (a -> F b)", "SMV"),
        ("digraph MONA_DFA {\n 1 -> 2 }", "DOT"),
        ("forall p. forall q. G (a_p <-> a_q)", "HyperLTL"),
        ("<<robot>> F goal", "ATL"),
        ("request |=> ##2 reply", "SystemVerilog"),
        ('filter(max, P=? [ F "a" ], "init")', "PRISM filter"),
        ('F<=5 "a"', "PRISM syntax"),
    ],
)
def test_other_notation_is_named(text, name):
    with pytest.raises(UsageError, match=re.escape(name)):
        Monitor.from_formula(text)


@pytest.mark.parametrize("text", ["F (A & E", "a <-> b -> ", "<> a & [] (b", "F x > 3", "F[0:5] (a U", 'F "AG (x)" &'])
def test_ordinary_syntax_error_names_no_notation(text):
    with pytest.raises(UsageError) as error_info:
        Monitor.from_formula(text)
    assert "looks like" not in str(error_info.value)
