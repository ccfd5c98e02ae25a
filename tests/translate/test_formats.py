"""Documents. What is written is read by other parsers than the adapters', or by the same with other settings."""

import gettext
import html
import itertools
import logging
import random
import re
import shutil
import subprocess

import lxml.html
import polib
import pytest
import srt
import webvtt
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin

import t2t_jax
from t2t_jax import InputError
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.documents.document import ADAPTERS, rewrite
from t2t_jax.documents.pieces import Job
from t2t_jax.text.spans import OBJECT, Passage, SpanKind
from tests.support import slow

WORDS = ("cat", "Dog", "sees", "house.", "big,", "Über", "runs!")
PROSE = re.compile("cat|Dog|sees|house|big|Über|runs")  # In the random documents, code has other words.
HOSTILE = [
    "<",
    "<b>",
    "</p>",
    "&",
    "&amp;",
    "|",
    '"',
    "'",
    "*",
    "**x**",
    "_y_",
    "#",
    "1.",
    "-",
    ">",
    "\n\n",
    "-->",
    "`",
]
HOSTILE += ["[a](b)", "[ref]", "]", "\\", "~~z~~", "$m$", "===", "<!--", "!", "00:00:01,000 --> 00:00:02,000"]


TAGS = {SpanKind.OPENING: "<g{}>", SpanKind.CLOSING: "</g{}>"}


def with_tags(function):
    """Lets a function of (text, line) see and write a passage's markup as <g1>, </g1> and <x2/>."""

    def translate_passage(passage, line):
        tags, opened, numbers = {}, [], itertools.count(1)
        for each in passage.markup:
            number = opened.pop() if each.kind is SpanKind.CLOSING else next(numbers)
            opened += [number] * (each.kind is SpanKind.OPENING)
            tags[TAGS.get(each.kind, "<x{}/>").format(number)] = each
        names = iter(tags)
        written, tag = function(re.sub(OBJECT, lambda _: next(names), passage.text), line), "|".join(tags) or "(?!)"
        return Passage(re.sub(tag, OBJECT, written), tuple(map(tags.get, re.findall(tag, written))))

    return translate_passage


def translate(text, format, function, target="de", fuzzy=False):
    return rewrite(text, format, Job(with_tags(lambda segment, _: function(segment)), "file", "en", target, fuzzy))


def shout(segment):
    return re.sub(r"<[^<>]*>|([^<>]+)", lambda part: part[0].upper() if part[1] else part[0], segment)


def segments(text, format):
    seen = []
    rewrite(text, format, Job(with_tags(lambda segment, line: seen.append((line, segment)) or segment)))
    return seen


def words(rng, *patterns, depth=2):
    """Random prose, some of it inside `patterns`, each at most once on a path."""
    parts = [rng.choice(WORDS)]
    for _ in range(rng.randrange(4)):
        pattern = rng.choice([*patterns, "@", "@"]) if depth else "@"
        inner = (
            words(rng, *(each for each in patterns if each[0] != pattern[0] or each[0] == "<"), depth=depth - 1)
            if depth
            else "cat"
        )
        parts += [pattern.replace("@", inner), rng.choice(WORDS)]
    return " ".join(parts)


def markdown(rng):
    def line(*more):
        marks = ("*@*", "**@**", "_@_", "~~@~~", "[@](u_r_l 'tip')", "[@][ref]", "[cat]", "[cat][]", "![@](i.png)")
        return words(rng, *marks, "`a*b`", "$x_1$", "<b>@</b>", "<https://a.org>", "[^n]", "&lt;", r"\*", *more)

    def block(depth):
        def inside(first, later):
            return first + "\n\n".join(block(depth - 1) for _ in range(rng.randint(1, 2))).replace("\n", "\n" + later)

        kinds = [
            lambda: line("\n@", "  \n@", "\\\n@"),
            lambda: f"## {line()} ##",
            lambda: f"{line()}\n===",
            lambda: f"| {line()} | `a\\|b` {line()} |\n|---|--:|\n{line()} | 1",
            lambda: f"- [x] {line()}\n- [ ] {line()}",
            lambda: "```py\nlet it be\n```",
            lambda: "$$\nx + y\n$$",
            lambda: f'<div title="cat">\n  {words(rng, "<i>@</i>")}\n<pre>\n  let it\n</pre></div>',
        ]
        containers = [lambda: inside("> ", "> "), lambda: inside("1. ", "   "), lambda: inside("*\t", "\t")]
        return rng.choice(kinds + containers * depth)()

    body = "\n\n".join(block(2) for _ in range(3))
    return f"---\nkey: value\n---\n{body}\n\n[ref]: /r\n[cat]: /c\n\n[^n]: {words(rng)}\n"


def page(rng):
    def line():
        tags = ("<b>@</b>", "<A href=x title='cat'>@</A>", '<img alt="@">'.replace("@", words(rng)), "<br>", "\n  @")
        return words(rng, *tags, "<code>a &lt; b</code>", "<span translate=no>let it</span>", "&amp;", "<!-- be -->")

    blocks = ["<p>@", "<ul><li>@<li translate=no>let it<li>@</ul>", "<table><tr><td>@<td>@</table>", "<h1>@</h1>"]
    blocks += ["<pre>let\n it</pre>", "<script>a<b && '<p>x'</script>", "<div>@<svg><text>be</text></svg></div>"]
    blocks += ["<input placeholder=cat>", "<style>p>a{}</style>"]
    body = re.sub("@", lambda _: line(), "\n".join(rng.choices(blocks, k=4)))
    return rng.choice([f"<!DOCTYPE html>\n<meta charset=utf-8><title>{words(rng)}</title>\n{body}\n", f"<hr>{body}"])


def cue(rng, *starts):
    lines = ["@", "@\n@", "- @\n- @", *(f"{start}@" for start in starts)]
    return re.sub("@", lambda _: words(rng, "<i>@</i>", "<b>@</b>"), rng.choice(lines))


def subrip(rng):
    return "\n".join(f"{n}\n00:00:{n}0,000 --> 00:00:{n}0,900\n" + cue(rng, r"{\an8}") + "\n" for n in range(1, 5))


def vtt(rng):
    cues = [f"id{n}\n00:{n}0.000 --> 00:{n}0.900 line:0\n{cue(rng, '<v Ann>', '&lt; ')}\n" for n in range(4)]
    return "\n".join(["WEBVTT - let it\n", "STYLE\n::cue { color: red }\n", "REGION\nid:be\n", "NOTE be\n", *cues])


def catalog(rng):
    entries = [
        'msgid "@"\nmsgstr ""',
        '#: a.c:1\n#, c-format\nmsgctxt "be"\nmsgid ""\n"@\\n"\n"@ \\"%s\\"\\n"\nmsgstr ""',
        'msgid "@"\nmsgid_plural "@"\nmsgstr[0] "alt"\nmsgstr[1] ""',
        '#, fuzzy\n#| msgid "be"\nmsgid "@"\nmsgstr   "alt"',
        '#~ msgid "let it"\n#~ msgstr ""',
    ]
    body = re.sub("@", lambda _: words(rng), "\n\n".join(rng.choices(entries, k=4)))
    return f'# be\nmsgid ""\nmsgstr ""\n"Language: de\\n"\n\n{body}\n'


READER = MarkdownIt().enable(["table", "strikethrough"]).use(front_matter_plugin).use(footnote_plugin)
READER.use(dollarmath_plugin, allow_space=False)


def read_html(text):
    """The structure, and the text."""
    root = lxml.html.document_fromstring(text)
    prose = [
        node.attrib.pop(key) for node in root.iter("*") for key in ("alt", "title", "placeholder") if node.get(key)
    ]
    code = [node.text_content() for node in root.xpath("//code|//pre|//script|//style|//svg|//*[@translate]")]
    tree = [(node.tag, dict(node.attrib), len(node)) for node in root.iter()]
    return [tree, code, len(prose)], " ".join([*root.itertext(), *prose])


def read_cues(cues, unescape):
    tags = r"</?[ibv]\b[^>]*>|\{\\an8\}"
    return [(times, re.findall(tags, text)) for *times, text in cues], unescape(
        " ".join(re.sub(tags, "", cue[-1]) for cue in cues)
    )


def read_vtt(text):
    file = webvtt.from_string(text)
    structure, prose = read_cues([(c.identifier, c.start, c.end, c.settings, c.raw_text) for c in file], html.unescape)
    return [structure, text.partition("id0")[0]], prose


def read_po(text):
    file = polib.pofile(text)
    texts = [each for entry in file if not entry.obsolete for each in entry.msgstr_plural.values() or [entry.msgstr]]
    entries = [(e.msgctxt, e.msgid, e.msgid_plural, e.flags, e.occurrences, e.obsolete, *e.msgstr_plural) for e in file]
    return [file.metadata, entries, texts.count("alt")], " ".join(texts)


FORMATS = {
    "markdown": (markdown, lambda text: read_html(READER.render(text))),
    "html": (page, read_html),
    "srt": (subrip, lambda text: read_cues([(c.index, c.start, c.end, c.content) for c in srt.parse(text)], str)),
    "vtt": (vtt, read_vtt),
    "po": (catalog, read_po),
}


@pytest.mark.parametrize("seeds", [range(4), *slow(range(4, 60))], ids=["few", "many"])
@pytest.mark.parametrize("format", ADAPTERS)
def test_only_prose_changes_and_a_translation_stays_text(format, seeds):
    make, read = FORMATS[format]
    for seed in seeds:
        rng = random.Random(seed)
        document = make(rng).replace("\n", rng.choice(["\n", "\r\n"]))
        same = translate(document, format, str)
        if format == "po":  # A copy of each msgid is what is filled in.
            assert translate(same, format, shout) == same
            assert set(document.splitlines()) - set(same.splitlines()) <= {'msgstr ""', 'msgstr[1] ""'}
        else:
            assert same == document
        structure, text = read(same)

        new_structure, new_text = read(translate(document, format, lambda line: PROSE.sub("Wort", line)))
        assert new_structure == structure, seed
        assert new_text.split() == PROSE.sub("Wort", text).split(), seed

        for marks in rng.sample(HOSTILE, 4):
            words = rng.choice([f"{marks} Wort {marks}", f"{marks}Wort{marks} ", f"Wort {marks}"])
            new_structure, new_text = read(
                translate(document, format, lambda line, words=words: PROSE.sub(lambda _: words, line))
            )
            assert new_structure == structure, (seed, words)
            expected = PROSE.sub(lambda _, words=words: words, text)
            assert "".join(new_text.replace("\u2060", "").split()) == "".join(expected.split()), (seed, words)


@pytest.mark.parametrize(
    ("format", "document", "expected"),
    [
        ("markdown", "+++\na = 1\n+++\nA **big\ndog** &amp; `x` run.", [(4, "A <g1>big dog</g1> & <x2/> run.")]),
        (
            "markdown",
            "> [!NOTE]\n> Look here.\n> Stay[^1].\n\n- [ ] Go",
            [(2, "Look here."), (3, "Stay<x1/>."), (5, "Go")],
        ),
        ("markdown", ":::tip\nGo {{ a_b }} :+1:\n:::\n# Stay {#id}", [(2, "Go <x1/> <x2/>"), (4, "Stay")]),
        ("markdown", '<div translate="no">\n\nKeep\n\n</div>\n\nA <kbd>Ctrl\n\nGo', [(7, "A"), (9, "Go")]),
        ("markdown", '[^1]: Go\n[a]: https://a.org "tip"\n[b]: Stay here', [(1, "Go"), (3, "[b]: Stay here")]),
        ("markdown", "\f\nIt is $5 or $6", [(2, "It is $5 or $6")]),
        (
            "html",
            "<nav><a>Home</a> | <a>Help</a></nav>\n<h1>It&#39;s<a>¶</a></h1>",
            [(1, "Home"), (1, "Help"), (2, "It's")],
        ),
        ("html", "<p>One<br>Two and<br>three <b>&lt;g1></b>", [(1, "One"), (1, "Two and<x1/> three <g2><g1></g2>")]),
        ("html", "<p translate=no>Keep <i translate=yes>Go</i><p>Stay", [(1, "Go"), (1, "Stay")]),
        ("html", "<textarea placeholder=Go>Keep</textarea><input value=Keep><b class=notranslate>Keep", [(1, "Go")]),
        ("html", "<p>这是一\n只狗</p>", [(1, "这是一只狗")]),
        ("srt", "1\n0:0:1,0 --> 0:0:2,0\n<i>Yesterday</i>\n<i>I ran.</i>", [(3, "Yesterday I ran.")]),
        (
            "srt",
            "1\n0:0:1,0 --> 0:0:2,0\n{\\an8}- Go\n-Stay\n2\n0:0:3,0 --> 0:0:4,0\n\n♪ La ♪",
            [(3, "Go"), (4, "Stay"), (8, "La")],
        ),
        ("vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n<v Ann>Tom &amp;\nJerry</v>", [(4, "Tom & Jerry")]),
        ("po", 'msgid "A \\"b\\"\\nand c\\nSize:\\t%d\\n"\nmsgstr ""', [(1, 'A "b" and c'), (1, "Size:"), (1, "%d")]),
    ],
)
def test_the_model_sees_whole_sentences_in_plain_characters(format, document, expected):
    assert segments(document, format) == expected


@pytest.mark.parametrize(
    ("document", "translation", "expected"),
    [
        ("Go", "a_b * 2 < 3 & https://a.org/~x_", "a_b * 2 < 3 & https://a.org/~x_"),
        ("Go", "1. Mai *x* 2020.", r"1\. Mai \*x\* 2020."),
        ("# Go", "1. Mai", "# 1. Mai"),
        ("a|b\n-|-", "x|y", "x\\|y|x\\|y\n-|-"),
        ("[Go] on\n\n[go]: /", "<g1>Los</g1> jetzt", "[Los][Go] jetzt\n\n[go]: /"),
        ("_Go_ on", "<g1>Los</g1>gehen", "<em>Los</em>gehen"),
        ("Go  \non", "Los<x1/>", "Los<br>"),
        ("> - A big\n>   red dog", "Ein großer roter Hund", "> - Ein großer\n>   roter Hund"),
    ],
)
def test_markdown_gets_escapes_only_where_it_needs_them(document, translation, expected):
    assert translate(document, "markdown", lambda _: translation) == expected


def test_a_translation_that_would_change_the_markup_is_left_out_with_a_warning(caplog):
    with caplog.at_level(logging.WARNING):
        assert translate("\n`a` or `b`", "markdown", lambda _: "Oder <x1/><x2/>") == "\n`a` or `b`"
    assert "line 2 is left" in caplog.text


def test_a_page_states_its_new_language_and_charset():
    document = '<html lang=en><meta charset="latin1"><p lang="en-US">go <q lang=fr>non</q>'
    assert (
        translate(document, "html", shout) == '<html lang="de"><meta charset="utf-8"><p lang="de">GO <q lang=fr>non</q>'
    )
    assert translate(document, "html", str) == document
    assert translate("<title>Go</title>", "html", lambda _: "Tür") == "<title>T&#252;r</title>"
    assert translate("<p>Go", "html", lambda _: "Tür") == "<p>Tür"


def test_a_cue_is_wrapped_again_and_its_times_keep_their_order():
    start = "WEBVTT\n\n00:01.000 --> 00:09.000\n"
    assert translate(f"{start}<i>a b</i>\n<i>c d</i>", "vtt", lambda _: "e f g h") == f"{start}<i>e f</i>\n<i>g h</i>"
    swapped = translate(f"{start}a <00:02.000>b <00:03.000>c", "vtt", lambda _: "a <x2/>c <x1/>b")
    assert swapped == f"{start}a <00:02.000>c <00:03.000>b"


TEMPLATE = r"""msgid ""
msgstr ""
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

msgid "one file"
msgid_plural "%d files"
msgstr[0] ""
msgstr[1] ""
"""


@pytest.mark.parametrize(
    ("language", "forms"),
    [("de", ["ONE FILE", "%D FILES"]), ("ru", ["%D FILE", "%D FILES", "%D FILES"]), ("ja", ["%D FILES"])],
)
def test_a_template_gets_the_plural_forms_of_its_language(language, forms, tmp_path):
    polib.pofile(translate(TEMPLATE, "po", shout, language)).save_as_mofile(tmp_path / "mo")
    with (tmp_path / "mo").open("rb") as file:
        loaded = gettext.GNUTranslations(file)
    assert (loaded.info()["language"], loaded.charset()) == (language, "UTF-8")
    assert list(polib.mofile(tmp_path / "mo")[0].msgstr_plural.values()) == forms
    assert loaded.ngettext("one file", "", 5) == "%D FILES"


def test_a_message_keeps_its_escapes_and_stays_a_valid_format_string():
    assert translate('msgid "\\033[1m go \\\\a"\nmsgstr ""', "po", shout).endswith('msgstr "\\033[1m GO \\\\a"')
    document = '#, c-format\nmsgid "half"\nmsgstr ""'
    assert translate(document, "po", lambda _: "50 %") == document


def messages(text, function=shout, language="de", flags="", plural=""):
    forms = f'msgid_plural "{plural}"\nmsgstr[0] ""\nmsgstr[1] ""' if plural else 'msgstr ""'
    [entry] = polib.pofile(translate(f'#, {flags}\nmsgid "{text}"\n{forms}\n', "po", function, language))
    return list(entry.msgstr_plural.values()) or entry.msgstr


def swap(segment):
    return " ".join(reversed(segment.split()))


@pytest.mark.parametrize(
    ("flags", "text", "function", "expected"),
    [
        ("c-format", "%s has %5d%% %m", swap, "%m %2$5d%% has %1$s"),
        ("c-format", "%.*s has %d", swap, ""),
        ("python-format", "%s has %d", swap, ""),
        ("python-format", "%(a)s has %(b)d", swap, "%(b)d has %(a)s"),
        ("python-brace-format", "{} has {:d}", swap, ""),
        ("ruby-format", "user %<name>s", shout, "USER %<name>s"),
        ("java-format", "it''s {0}", lambda text: text.replace("it's", "c'est l'"), "c''est l'' {0}"),
        ("", "E&xit", {"Exit": "Beenden"}.get, "&Beenden"),
        ("", "Pre_ferences…", {"Preferences…": "Die Präferenzen…"}.get, "Die Prä_ferenzen…"),
        ("", "_File", {"File": "文件"}.get, "文件(_F)"),
        ("", "R&D and max_size", str, "R&D and max_size"),
    ],
)
def test_a_messages_directives_and_shortcut_keep_their_meaning(flags, text, function, expected):
    assert messages(text, function, flags=flags) == expected


def test_a_tab_may_follow_a_keyword():
    assert translate('msgid\t"go"\nmsgstr\t""', "po", shout).endswith('msgid\t"go"\nmsgstr "GO"')


@pytest.mark.parametrize(
    ("singular", "plural", "expected"),
    [
        ("One file", "%d files", "%d FILE"),
        ("%s has a new file", "%s has %d new files", "%s HAS %d NEW FILE"),
        ("Delete file", "Delete %d files", "DELETE %d FILE"),
        ("Delete one file", "Delete all %d files", "DELETE ALL %d FILES"),
    ],
)
def test_a_form_that_zero_shares_keeps_its_number_and_is_singular(singular, plural, expected):
    first, *others = messages(singular, language="fr", flags="c-format", plural=plural)
    assert first == expected and {*others} == {plural.upper().replace("%D", "%d").replace("%S", "%s")}


def test_a_form_for_one_alone_needs_no_number():
    assert messages("One file", language="de", flags="c-format", plural="%d files") == ["ONE FILE", "%d FILES"]


PYBABEL = r"""# Translations template for PROJECT.
#, fuzzy
msgid ""
msgstr ""
"Project-Id-Version: PROJECT VERSION\n"
"Content-Type: text/plain; charset=utf-8\n"
"Generated-By: Babel 2.17.0\n"

#: a.py:1
#, python-format
msgid "%(n)d file"
msgid_plural "%(n)d files"
msgstr[0] ""
msgstr[1] ""

#~ msgid "old"
#~ msgstr "alt"

#| msgid "went"
msgid "go"
msgstr ""

msgid "done"
msgstr "fertig"
"""


@pytest.mark.parametrize("language", [None, "", "en", "en_US"])
def test_a_template_gets_the_targets_language_and_rule_and_new_entries_are_marked_for_review(language, tmp_path):
    fields = "" if language is None else f'"Language: {language}\\n"\n"Plural-Forms: nplurals=2; plural=(n != 1);\\n"\n'
    output = translate(PYBABEL.replace('"Generated', fields + '"Generated'), "po", shout, "ro", fuzzy=True)
    catalog = polib.pofile(output)
    assert catalog.metadata["Language"] == "ro" and not catalog.metadata_is_fuzzy and len(catalog[0].msgstr_plural) == 3
    assert [entry.flags for entry in catalog] == [["fuzzy", "python-format"], [], ["fuzzy"], []]
    if shutil.which("msgfmt"):
        subprocess.run(["msgfmt", "-c", "-f", "-o", tmp_path / "mo", "-"], input=output.encode(), check=True)


@pytest.mark.parametrize(("locale", "target"), [("zh_TW", "zh"), ("sr@latin", "sr"), ("sr_RS.UTF-8", "sr-Latn")])
def test_a_catalogue_for_another_script_is_refused(locale, target):
    with pytest.raises(InputError, match=f"its Language is {locale}, but the model translates into {target}"):
        translate(TEMPLATE.replace("Language: ", f"Language: {locale}"), "po", shout, target)


def test_the_flag_leaves_entries_unmarked_and_one_without_a_translation_stays_empty(cli, trained, scripted, tmp_path):
    scripted(lambda text: "" if text == "Stay" else "Los")
    (file := tmp_path / "a.pot").write_text('msgid "Go"\nmsgstr ""\n\nmsgid "Stay"\nmsgstr ""\n')
    for flags, marks in (([], ["fuzzy"]), (["--no-fuzzy"], [])):
        catalog = polib.pofile(cli("translate", trained, "--input", file, *flags).out)
        assert [(entry.msgstr, entry.flags) for entry in catalog] == [("Los", marks), ("", [])]


@pytest.mark.parametrize(
    ("format", "document"),
    [
        *(("html", "<p>GO <?php echo $user->name; ?> ON"), ("html", "<p>GO <%= user.name %> ON<% if a < b %>")),
        ("html", """<a href="<?= url("a") ?>" title="GO {{ t("hi", {n: 1}) }}">GO {{ t("hi", {n: 1}) }}</a>"""),
        ("html", "{% if a %}GO{% endif %}{% raw %}<p>let it{% endraw %}{# be #}<?php let(it) <b>be"),
        ("html", "<textarea>a <b text</textarea><p>GO</p><title>GO</title>"),
        ("markdown", "GO\n{% highlight ruby %}\nlet it\n\nbe *so*\n{% endhighlight %}\nGO {% raw %}a b{% endraw %} ON"),
        ("markdown", "{{< highlight go >}}\nlet it\n\nbe\n{{< /highlight >}}\n\n{{% note %}}\nGO\n{{% /note %}}"),
        (
            "markdown",
            "import Card from './card';\nimport {\n  a,\n} from 'b'\n\nexport const a = 'b c'\n\nGO <%= a b %>",
        ),
        ("markdown", '--8<-- "a.md"\n\n:::{note}\n:class: warning here\nGO\n:::\n\n:class: warning\n\n*[A]: let it'),
        (
            "markdown",
            '!!! note "Let it"\n\n    GO\n    ON\n\n        let it\n\n    - GO\n\n??? warning\n    GO\n\n    ON',
        ),
        ("markdown", '- GO\n\n  === "Linux"\n\n      GO\n\n      === "Arch"\n          ON\n\nGO\n\n    let it'),
        ("srt", "1\n00:00:01,000 --> 00:00:02,000\n10:30:00 TO 11:45:00 TODAY.\n"),
    ],
)
def test_other_syntaxes_are_copied_and_the_prose_among_them_is_translated(format, document):
    source = re.sub(r"\b(?:GO|ON|TO|TODAY)\b", lambda word: word[0].lower(), document)
    assert translate(source, format, shout) == document


def test_attributes_stay_with_their_link():
    assert translate("[Buy](buy.md){ .big } now", "markdown", swap) == "now [Buy](buy.md){ .big }"


def test_a_form_submits_what_it_did():
    form = '<option>red "a"<option value=b>blue</option><input type=submit name=a value=go><input type=submit value=go>'
    assert translate(form, "html", shout) == (
        '<option value="red &quot;a&quot;">RED "A"<option value=b>BLUE</option>'
        '<input type=submit name=a value=go><input type=submit value="GO">'
    )


def test_only_what_is_translated_gets_the_new_language_and_direction():
    page = '<html lang="en"{}><div translate="no"><p lang="en" dir="ltr">keep</p></div><p dir="ltr">go'
    expected = '<html{} lang="ar"{}><div translate="no"><p lang="en" dir="ltr">keep</p></div><p dir="rtl">GO'
    assert translate(page.format(' dir="ltr"'), "html", shout, "ar") == expected.format("", ' dir="rtl"')
    assert translate(page.format(""), "html", shout, "ar") == expected.format(' dir="rtl"', "")


def test_spaces_stay_what_and_where_they_were(scripted):
    model, _ = scripted(lambda text: text.replace("euros", "Euro").replace("and", "und"))
    assert t2t_jax.translate_document(model, "<p>10&nbsp;euros", "html") == "<p>10&nbsp;Euro"
    assert t2t_jax.translate_document(model, "<p>We and<img><b> Anna</b>", "html") == "<p>We und<img><b> Anna</b>"
    cue = "WEBVTT\n\n00:01.000 --> 00:09.000\nWe and<00:03.200><c> I</c><00:04.200><c> and</c>"
    assert re.sub("<.*?>", "", t2t_jax.translate_document(model, cue, "vtt")).endswith("We und I und")


@pytest.mark.parametrize(
    ("texts", "whole", "translation", "expected"),
    [
        (["I saw the", "big dog."], "I saw the big dog.", "Ich habe ihn gesehen.", ["Ich habe ihn", "gesehen."]),
        (["<i>I saw</i>", "<i>a dog.</i>"], "I saw a dog.", "Ich sah Hunde.", ["<i>Ich sah</i>", "<i>Hunde.</i>"]),
        (["We <b>go</b>", "on."], "We <g1>go</g1> on.", "<g1>Wir gehen</g1>.", ["<b>Wir</b>", "<b>gehen</b>."]),
        (["Thank you", "very much."], "Thank you very much.", "Danke.", ["Danke.", "Danke."]),
    ],
)
def test_a_sentence_over_two_cues_is_translated_whole_and_shared_out(texts, whole, translation, expected):
    cues = "1\n00:00:01,000 --> 00:00:02,000\n{}\n\n2\n00:00:02,100 --> 00:00:04,000\n{}\n"
    assert translate(cues.format(*texts), "srt", {whole: translation}.get) == cues.format(*expected)
    assert len(segments(cues.format("Chapter One", "It was dark."), "srt")) == 2


VTT_CUES = "WEBVTT\n\n00:01.000 --> 00:02.000\n{}\n\n00:02.000 --> 00:04.000\n{}\n"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["<v I>I saw the</v>", "<v I>big dog.</v>"], ["<v I>Ich sah den</v>", "<v I>großen Hund.</v>"]),
        (["<v Ann>I saw the", "big dog."], ["<v Ann>Ich sah den", "großen Hund."]),
        (
            ["I <00:01.300>saw<00:01.600> the", "big <00:03.000>dog."],
            ["Ich <00:01.300>sah <00:01.600>den", "großen <00:03.000>Hund."],
        ),
    ],
)
def test_cues_of_one_voice_or_with_times_of_words_are_joined_too(texts, expected):
    function = {"I saw the big dog.": "Ich sah den großen Hund."}.get
    assert translate(VTT_CUES.format(*texts), "vtt", function) == VTT_CUES.format(*expected)
    assert translate(VTT_CUES.format(*texts), "vtt", str) == VTT_CUES.format(*texts)


@pytest.mark.parametrize("texts", [["<v Ann>I saw the", "<v Tom>big dog."], ["we saw", "we saw\nthe<00:03.000> dog"]])
def test_cues_of_two_voices_and_captions_that_scroll_stay_apart(texts):
    assert [line for line, _ in segments(VTT_CUES.format(*texts), "vtt")] == [4, 7]


CUE = "1\n00:00:01,000 --> 00:00:02,000\nGo\n\n"


@pytest.mark.parametrize(
    ("format", "document", "line"),
    [
        ("markdown", "Go\n\n" + "> " * 100 + "Stay", 3),
        ("markdown", "Go\n\0", 2),
        ("html", "<p>Go\n<!-- Stay", 2),
        ("html", '<p>Go\n\n<a href="x>Stay</a>', 3),
        ("srt", "\nGo\n" + CUE, 2),
        ("srt", CUE + "2\n00:00:03,000 -> 00:00:04,000\nStay", 5),
        ("srt", CUE + "2\nStay", 5),
        ("srt", CUE + "00:00:03,000 --> 00:0", 5),
        ("vtt", CUE, 1),
        ("vtt", "WEBVTT\n\nid\n00:01.000 --> soon\nGo", 4),
        ("vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\nGo\n\nStay", 6),
        ("po", 'msgid "a"\nmsgstr ""\n\nmsgid "b\nmsgstr ""', 4),
        ("po", 'msgid "a"\nmsgstr ""\n\nmsgid "b"', 4),
        ("po", 'msgid "a"\n\n#: x\nmsgid "b"\nmsgstr ""', 1),
        ("po", 'msgid "a"\nmsgid_plural "b"\nmsgstr ""', 1),
        (
            "po",
            TEMPLATE.replace("INTEGER; plural=EXPRESSION", "2; plural=n +").replace("Language: ", "Language: de"),
            1,
        ),
        ("po", TEMPLATE.replace("Language: ", "Language: fr"), 1),
    ],
)
def test_a_malformed_document_is_refused_with_its_line(format, document, line):
    with pytest.raises(InputError, match=f"^file, line {line}: "):
        translate(document, format, shout)


@pytest.mark.parametrize("format", ADAPTERS)
@pytest.mark.parametrize("document", ["", "\n", "\ufeff \r\n"])
def test_an_empty_document_stays_empty(format, document):
    assert translate(document, format, shout) == document


SOURCE = demo_pairs("test")[0][0]


@pytest.mark.parametrize(
    ("name", "encoding", "document"),
    [
        ("a.MD", "utf-8", "# @\n\n```\nThe cat.\n```"),
        ("a.srt", "utf-16", "1\r\n00:00:01,000 --> 00:00:02,000\r\n@\r\n"),
        ("a.htm", "cp1252", "<html><meta charset=latin1><!-- “é” -->@"),
    ],
)
def test_the_command_goes_by_the_suffix_and_writes_utf8(name, encoding, document, cli, trained, translator, tmp_path):
    (tmp_path / name).write_bytes(document.replace("@", SOURCE).encode(encoding))
    cli("translate", trained, "--input", tmp_path / name, "--output", tmp_path / "out")
    expected = document.replace("@", translator.translate([SOURCE])[0]).replace("latin1", "utf-8")
    assert (tmp_path / "out").read_bytes() == expected.encode("utf-8-sig" if encoding == "utf-16" else "utf-8")


def test_the_command_refuses_what_it_would_destroy_and_writes_nothing(cli, trained, tmp_path):
    def run(name, *flags, status=2):
        (tmp_path / name).write_text(SOURCE)
        return cli(
            "translate", trained, "--input", tmp_path / name, "--output", tmp_path / "out", *flags, status=status
        ).err

    for name in ("a.csv", "a.tsv", "a.json", "a.xml.gz"):
        assert "--format text" in run(name)
    for flag in ("--nbest=2", "--jsonl", "--details", "--prefix=a", "--split=long", "--corpus-format=text"):
        assert flag.partition("=")[0] in run("a", "--format=html", flag)
    assert "a.srt, line 1: expected a cue" in run("a.srt")
    assert not (tmp_path / "out").exists()
    run("a.csv", "--format", "text", status=0)


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("a", "<!DOCTYPE html>\n<p>Go", "--format html"),
        ("a", TEMPLATE, "--format po"),
        ("a.xml", "<srcset>", "--corpus-format sgml"),
    ],
    ids=["html", "po", "sgml"],
)
def test_a_refusal_names_the_flag_that_reads_the_file(name, text, advice, cli, trained, tmp_path):
    (tmp_path / name).write_text(text)
    assert advice in cli("translate", trained, "--input", tmp_path / name, status=2).err


def test_a_document_takes_a_glossary_as_lines_do(cli, trained, scripted, tmp_path):
    scripted(lambda text: "Der Hund")
    (terms := tmp_path / "terms.tsv").write_bytes("dog\tKöter\n".encode("cp1252"))
    (page := tmp_path / "a.md").write_text("# The dog")
    flags = "--glossary", terms, "--encoding", "cp1252"
    assert cli("translate", trained, "--input", page, *flags).out == "# Der Köter"
    assert "only one of" in cli("translate", trained, "--format", "html", "--glossary", "-", status=2).err


def test_a_documents_own_object_character_and_messages_come_through(scripted):
    model, _ = scripted(lambda text: text.replace("dog", "Hund"))
    page = "<p>A \ufffc <b>dog</b> sees {n, plural, other {# <i>dog</i> &lt;g1&gt;}}.</p>"
    assert t2t_jax.translate_document(model, page, "html") == page.replace("dog", "Hund")


def test_a_label_may_lose_a_line_in_translation(scripted):
    model, _ = scripted(lambda text: "Auto" if "car" in text else "Los.")
    assert t2t_jax.translate_document(model, "![red\ncar](x.png) Go.", "markdown") == "![Auto](x.png) Los."


def test_a_document_takes_mbr(scripted):
    model, _ = scripted(lambda text: "Der Hund")
    assert t2t_jax.translate_document(model, "# The dog", "markdown", mbr=4) == "# Der Hund"


def test_python_refuses_what_the_command_does(translator):
    for format, options in (("rst", {}), ("html", {"nbest": 2}), ("html", {"details": True})):
        with pytest.raises(InputError):
            t2t_jax.translate_document(translator, "Go", format, **options)


@pytest.mark.slow
def test_a_warning_names_the_line_of_the_document(translator, caplog):
    with caplog.at_level(logging.WARNING):
        t2t_jax.translate_document(translator, f"<hr>\n\n<p>{'the dog ' * 200}", "html")
    assert "in chunks: line 3" in caplog.text
