import re
from pathlib import Path

import pytest

import t2t_jax
from t2t_jax.text import protecting
from t2t_jax.text.layout import put_together, take_apart
from t2t_jax.text.placing import Snippet
from t2t_jax.text.protecting import protected_spans
from t2t_jax.text.sentences import join_chunks

LINKS = [
    *("https://a.org/x", "HTTP://A.org:80/x?y=1&z=a.B#c", "https://a.org/wiki/Dog_(film)", "ftp://u:p@a.org/%20s"),
    *("https://a.org/wiki/北京", "https://a.org/cafe\u0301", "www.a.it", "example.com", "a.it/x", "mailto:a@b.org"),
    *("a.o'neil+x@b-c.co.uk", "jörg@bücher.de", "/usr/share/doc", "C:\\temp\\new.txt"),
]
PLACEHOLDERS = [
    *("{0}", "{}", "{name}", "{n:.2f}", "{0!r}", "{{ user.name }}", "${name}", "%{name}", "$HOME", "%PATH%"),
    *("%s", "%d", "%1$s", "%(name)s", "%-5.2f", "%lld", "%@", "%1", "<br/>", '<a href="x. Y">', "&amp;", "`a.b()`"),
    *("<!-- Go. <b> -->", "<!DOCTYPE html>", "<script>if (a < b) go('<b>');</script>", "<code>a. B</code>"),
    *("<input disabled>", "\x1b[1;32m", '<img alt="a > b">', "``a ` b``", "👩🏽‍🚀", "🇩🇪", "1️⃣", "❤️"),
]


def sentences(line, language=None):
    return [part.text for part in take_apart(line, language) if not part.is_copied]


def spans(line):
    return [line[span.start : span.end] for span in protected_spans(line)]


@pytest.mark.parametrize("span", LINKS + PLACEHOLDERS)
def test_a_span_is_found_without_the_punctuation_around_it(span):
    for line in (f"See {span}. It rains.", f"See ({span}), then go.", f'See "{span}"!', span):
        assert spans(line) == [span]
    assert sentences(f"See {span}. It rains.") == [f"See {span}.", "It rains."]


def test_ordinary_text_has_no_spans():
    assert protected_spans("It is 100% sure, 50%off, $5 and/or 3.5 km/h, e.g. if a < b and c > d. R&D; @home") == []
    assert protected_spans("eine 50 %ige Lösung, %100 doğru") == []
    assert protected_spans("snake_case_name, 2*3*4, a * b * c, f***ing s***, ____, *.txt and *.py, © 2020") == []
    assert protected_spans("if a<b and c>d, or i<n then j>0") == []


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("en", ["A dog runs.", "A man sleeps!", "Do two girls sing?"]),
        ("en", ["Dr. Brown of St. Louis saw Italy vs. France in room No. 5.", "He likes Node.JS."]),
        ("en", ['"Why?" she asks.', "Why not? he says."]),
        ("de", ["Am 3. Mai kam z. B. der 2. Sohn.", "Er ist 5.", "Im 19. Jahrhundert nicht."]),
        (None, ["Er kam am 3. Mai, z. B. mit Otto.", "Sie nicht."]),
        ("cs", ["Přijel 3. května.", "Ona ne."]),
        ("am", ["ሰላም ነው።", "እንዴት ነህ።"]),
        ("ur", ["یہ کتاب ہے۔", "وہ قلم ہے۔"]),
        ("km", ["ខ្ញុំទៅ។", "គាត់មក។"]),
    ],
)
def test_sentences_end_in_any_script_but_not_at_abbreviations_or_ordinals(language, expected):
    assert sentences(" ".join(expected), language) == expected


@pytest.mark.parametrize(
    "margin",
    ["  - ", "\t* ", "•", "1. ", "  12) ", "2.1. ", "(a) ", "iv. ", "> > ", "## ", "- [x] ", "— ", "✅ ", "   "],
)
def test_indents_and_bullets_are_copied(margin):
    assert [(part.text, part.is_copied) for part in take_apart(f"{margin}A dog.")] == [
        (margin, True),
        ("A dog.", False),
    ]


@pytest.mark.parametrize(
    "line", ["3. Mai ist heute.", "d. h. nichts.", "-5 degrees are cold.", "3 dogs run.", "1.000.000 Leute."]
)
def test_the_start_of_a_sentence_is_not_taken_for_a_bullet(line):
    assert sentences(line, "de") == [line]


def test_pieces_are_joined_with_spaces_only_where_their_script_has_them():
    assert join_chunks(["你好。", "", "再见", "朋友"]) == "你好。再见朋友"
    assert join_chunks(["「行こう。」", "CDです。"]) == "「行こう。」CDです。"
    assert join_chunks(["안녕.", "잘 가."]) == "안녕. 잘 가."
    for line, sentences, joined in (
        ("Hi. Bye.", ["你好。", "再见。"], "你好。再见。"),
        ("你好。再见。", ["Hi.", "Bye."], "Hi. Bye."),
    ):
        snippets = put_together(take_apart(line), [[Snippet(text, 0)] for text in sentences])
        assert "".join(snippet.text for snippet in snippets) == joined


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("<b>Go.</b> <i>Dr</i>. Brown stays.", ["Go.", "<i>Dr</i>. Brown stays."]),
        ("Go.<br>He said **go. Stay** here.", ["Go.", "He said **go.", "Stay** here."]),
        ("<tr><td>Name</td><td>Age</td></tr>", ["Name", "Age"]),
        ("😀 Go <b>now.</b> 😀", ["Go <b>now.</b>"]),
    ],
)
def test_sentences_are_found_through_markup_and_hold_only_what_they_must(line, expected):
    assert sentences(line) == expected


@pytest.mark.parametrize("unit", ["a.", "a-", "{", "{{a}", "%s ", "<a ", "](", "a@", "a.it/", ")", "A b. ", " ", "*a "])
def test_the_parts_of_a_long_line_spell_it(unit):
    line = "See " + unit * (12_000 // len(unit))
    parts = take_apart(line)
    assert "".join(part.text for part in parts) == line


def test_no_pattern_repeats_a_group_possessively():
    """Before 3.11.5, as in Debian 12, Python matches (?:ab)*+ wrongly. The atomic (?>(?:ab)*) means the same."""
    sources = [file.read_text("utf-8") for file in Path(t2t_jax.__file__).parent.rglob("*.py")]
    for text in [*sources, protecting._PROTECTED]:
        assert not re.findall(r".*\)(?:[*+]|\{+[\d,]+\}+)\+.*", text)
