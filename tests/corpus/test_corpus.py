import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import zipfile
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t2t_jax.base.errors import InputError
from t2t_jax.corpus.reading import FORMATS, Pair, ReadOptions, read_aligned, read_corpus, read_sentence_batches

PAIRS = [("A dog, running.", "Ein Hund; er läuft."), ('He said "no"', "Er sagte „nein“"), ("R&D <3", "F&E")]
EN_DE = ("en", "de")
SGML = '<srcset setid="t">\n<DOC docid="1">\n<p>\n{}</p>\n</DOC>\n</srcset>\n'


def table(rows, separator=",", **style):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, **style).writerows(rows)
    return buffer.getvalue()


def tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def tmx(pairs, tags=EN_DE, prologue='<?xml version="1.0"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">', quote=escape):
    unit = "<tu>" + "".join(f'<tuv xml:lang="{tag}"><seg>{{}}</seg></tuv>' for tag in tags) + "</tu>"
    body = "".join(unit.format(*map(quote, pair)) for pair in pairs)
    return f'{prologue}<tmx><header srclang="en"/><body>{body}</body></tmx>'


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")

    def write(*contents, suffix=""):
        files = [folder / f"{name}{suffix}" for name in ["one", "two", "three"][: len(contents)]]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        return [str(file) for file in files]

    return write


@pytest.fixture(scope="module")
def read(write):
    def read(*contents, suffix="", **options):
        return [pair[:2] for pair in read_corpus(write(*contents, suffix=suffix), ReadOptions(**options))]

    return read


@pytest.mark.parametrize("inner", ["\r", "\u2028", "\f", "\t"])
def test_breaks_and_tabs_inside_an_aligned_line_are_text(read, inner):
    assert read(f"a{inner}b\nc\n", "x\ny\n") == [(f"a{inner}b", "x"), ("c", "y")]


@pytest.mark.parametrize(
    "source", ["a\r\nb\r\n", "a\rb\r", "\ufeffa\nb\n", "a\nb", "a\nb\n\n \n", gzip.compress(b"a\nb\n", mtime=0)]
)
def test_how_a_side_was_saved_does_not_change_the_pairs(read, source):
    assert read(source, "x\ny\n") == read(source, "x\ny\n\n") == [("a", "x"), ("b", "y")]


@pytest.mark.parametrize(("source", "target"), [(3, 4), (4, 3), (2, 9000)])
def test_a_count_mismatch_names_both_files_and_counts(read, source, target):
    with pytest.raises(InputError, match=rf"one has {source}, \S*two has {target}$"):
        read("a\n" * source, "x\n" * target)


def test_blank_lines_do_not_hide_a_count_mismatch(read):
    with pytest.raises(InputError, match=r"one has 1, \S*two has 4$"):
        read("a\n", "x\n\n\ny\n")


def test_pairs_with_empty_sides_are_kept_with_their_lines(write):
    pairs = list(read_corpus(write("a\n\n\nc\n\n", "x\ny\n\nz\nw\n")))
    assert pairs == [Pair("a", "x", 1), Pair("", "y", 2), Pair("", "", 3), Pair("c", "z", 4), Pair("", "w", 5)]


def test_any_number_of_files_align(write):
    assert list(read_aligned(write("a\n\n", "b\nc\n\n", "d\ne"))) == [("a", "b", "d"), ("", "c", "e")]


def test_a_corpus_can_come_from_a_pipe():
    output, entry = os.pipe()
    os.write(entry, table([EN_DE, *PAIRS]).encode())
    os.close(entry)
    assert [pair[:2] for pair in read_corpus([f"/dev/fd/{output}"])] == PAIRS
    os.close(output)


def test_sgml_gives_its_segments(write):
    segments = '<seg id="1">R&D < 3 &amp; &copy=1</seg><SEG id=2></SEG>\n<seg id="3">\nb\n</seg><seg/>\n'
    assert list(read_sentence_batches(*write(SGML.format(segments)))) == [["R&D < 3 & &copy=1", "", "b", ""]]


ONE_FILE = {
    "tsv": tsv(PAIRS),
    "tsv with a title": "My corpus\n\n" + tsv(PAIRS),
    "tsv with ids": tsv((str(i), a, str(i + 7), b) for i, (a, b) in enumerate(PAIRS)),
    "tsv from tatoeba": tsv((a, b, f"CC-BY 2.0 (France) #{len(a)}") for a, b in PAIRS),
    "tsv from a spreadsheet": table([("English", "German"), *PAIRS], "\t").encode("utf-16"),
    "tsv joined twice": tsv([EN_DE, PAIRS[0], EN_DE, *PAIRS[1:]]),
    "triple bars": "".join(f"{a} ||| {b}\n" for a, b in PAIRS),
    "csv": table(PAIRS),
    "csv all quoted": table([EN_DE, *PAIRS], quoting=csv.QUOTE_ALL),
    "csv with semicolons": "\ufeffsep=;\r\n" + table(PAIRS, ";"),
    "csv with a title": table([("My corpus", ""), ("Exported", "today"), ("", ""), EN_DE, *PAIRS, ("", "")]),
    "csv in the other order": table([("Deutsch", "en_US"), *(pair[::-1] for pair in PAIRS)]),
    "csv with sides": table([("Target text", "Source text"), *(pair[::-1] for pair in PAIRS)]),
    "csv with more columns": table([("id", "source", "de", "fr", "en"), *((1, "web", b, "x", a) for a, b in PAIRS)]),
    "csv with countries": table([("German (Germany)", "English (United States)"), *(pair[::-1] for pair in PAIRS)]),
    "tsv from pandas": tsv([("translation.de", "translation.en"), *(pair[::-1] for pair in PAIRS)]),
    "tsv joined with marks": "\ufeff" + tsv([EN_DE, PAIRS[0]]) + "\ufeff" + tsv([EN_DE, *PAIRS[1:]]),
    "json with longer keys": jsonl({"de_sent": b, "lang_en": a} for a, b in PAIRS),
    "flat json": jsonl({"id": 1, "tgt": b, "src": a} for a, b in PAIRS),
    "nested json": jsonl({"id": "1", "translation": {"de": b, "en": a}} for a, b in PAIRS),
    "tmx": tmx(PAIRS),
    "tmx with regions": tmx([(b, "x", a) for a, b in PAIRS], ("DE-de", "fr", "en-GB")).encode("utf-16"),
    "tmx in cp1252": tmx(PAIRS, prologue='<?xml version="1.0" encoding="windows-1252"?>').encode("cp1252"),
}


@pytest.mark.parametrize("form", ONE_FILE)
def test_every_form_of_one_file_gives_the_same_pairs(read, form):
    assert read(ONE_FILE[form], langs=EN_DE) == PAIRS
    if form.startswith(("csv", "tsv")):
        assert read(ONE_FILE[form], suffix=f".{form[:3]}", langs=EN_DE) == PAIRS


@pytest.mark.parametrize(
    "rows",
    [
        [('"Wait', '"Warte'), ('for me."', 'auf mich."')],
        [('"Hello."', '"Hallo."'), ("Bye", "Tschüss")],
        [("a", '"b'), ('c"', "d")],
        [("No", "Nein"), ("Hi", "Hallo"), ("It", "Es")],
        [("hello", "hallo"), ("good morning", "guten Morgen")],
        [("S1", "T1"), ("S2", "T2")],
    ],
)
def test_bare_quotes_and_short_first_rows_of_a_tsv_are_text(read, rows):
    assert read(tsv(rows), langs=EN_DE) == rows


def test_spreadsheet_quotes_are_noticed_far_down_a_tsv(read):
    assert read(table([PAIRS[0]] * 1500 + PAIRS, "\t"))[-3:] == PAIRS


def test_a_spreadsheet_cell_may_hold_a_line_break(read):
    rows = [("a", "x\ny"), ("b", "z")]
    assert read(table(rows, "\t")) == read(table(rows)) == rows


def test_a_row_is_numbered_by_the_line_on_which_it_starts(write):
    pairs = read_corpus(write('en,de\n"a\nb",x\n\nc\n', suffix=".csv"), ReadOptions(langs=EN_DE))
    assert list(pairs) == [Pair("a\nb", "x", 2), Pair("c", "", 5)]


def test_a_guessed_direction_is_logged(read, caplog):
    assert read(tmx([("x", "a")], ("de", "en"))) == [("a", "x")]
    assert "'en' as the source and 'de' as the target" in caplog.text


def test_guesses_that_could_lose_or_reverse_a_pair_are_logged(read, caplog):
    assert read(jsonl({"q": a, "r": b} for a, b in PAIRS), langs=EN_DE) == PAIRS
    assert "'q' as the source and 'r' as the target; `data.columns" in caplog.text
    assert read(tsv(PAIRS), header=True) == PAIRS[1:] and "`data.header` leaves out line 1" in caplog.text


def test_the_suffixes_of_aligned_files_set_their_direction(tmp_path, caplog):
    for name, text in ("a.en", "Yes."), ("a.de", "Ja."):
        (tmp_path / name).write_text(text)
    assert list(read_corpus([f"{tmp_path}/a.en", f"{tmp_path}/a.de"], ReadOptions(("de", "en")))) == [
        Pair("Ja.", "Yes.", 1)
    ]
    assert "`data.langs` says the opposite" in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        "<seg> is a tag.",
        '<seg id="1"> and </seg> are tags.',
        "<srcset> is a tag.",
        "<tmx> is a tag.",
        "<xliff> is a tag.",
        '<?xml version="1.0"?> comes first.',
        "<!DOCTYPE html> comes first.",
        '{"a": 1} is an object.',
        'msgid "a" starts an entry.',
    ],
)
def test_a_first_sentence_may_start_like_markup(read, write, line):
    pairs = [(line, "Eins."), ("Two.", "Zwei.")]
    assert read(f"{line}\nTwo.\n", "Eins.\nZwei.\n") == read(tsv(pairs)) == pairs
    assert list(read_sentence_batches(*write(line))) == [[line]]


@pytest.mark.parametrize("content", ['<seg id="1">a</seg>\n<seg id="2">b</seg>\n', "<seg>\na\n</seg><seg>b</seg>"])
def test_segments_need_nothing_around_them(read, content):
    assert read(content, "x\ny\n") == [("a", "x"), ("b", "y")]


@pytest.mark.parametrize(
    ("rows", "warns"),
    [
        ([("Question", "Our answer"), *PAIRS], True),
        ([("Hi.", "Hallo."), *PAIRS], False),
        ([("House", "Haus"), ("Tree", "Baum"), ("Ice cream", "Eis")], False),
    ],
)
def test_a_first_row_of_bare_words_above_sentences_is_kept_with_a_warning(read, caplog, rows, warns):
    assert read(table(rows), suffix=".csv") == rows
    assert ("is read as a pair; if it is a header, give `data.header=true`" in caplog.text) == warns


@pytest.mark.parametrize("pair", [("Two lines", "Erste\nzweite"), ("First\nsecond", "Zwei Zeilen")])
def test_a_cell_with_a_line_break_far_down_a_tsv_is_not_cut(read, pair):
    content = table([("One", "Eins")] * 1200 + [pair], "\t", lineterminator="\n")
    with pytest.raises(InputError, match=r"line 1201.*`data.format=csv`"):
        read(content)
    assert read(content, format="csv")[-1] == pair


def test_a_tmx_unit_with_two_regions_keeps_the_first(read):
    extra = '<tuv xml:lang="de-CH"><seg>x</seg></tuv></tu>'
    assert read(tmx(PAIRS, ("en", "de-DE")).replace("</tu>", extra, 1), langs=EN_DE) == PAIRS


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ("<bpt>&lt;b></bpt>a <hi>b</hi><ept>&lt;/b></ept>", "a b"),
        ("<bpt>&lt;b></bpt>W<ept>&lt;/b></ept>ord", "Word"),
        ('Close the lid<ph type="lb">…</ph>and wait.', "Close the lid and wait."),
        ("Close the lid.<ph>&lt;br/></ph><ph/>Wait<ph>&lt;img/></ph>.", "Close the lid. Wait."),
        ("one<ept>&lt;/li></ept><bpt>&lt;li></bpt>two<ut>\\par</ut>three", "one two three"),
        ("Delete <ph>{0}</ph> files?", "Delete {0} files?"),
        ("<ph>%1$s</ph> has x<ph>${n}</ph>", "%1$s has x${n}"),
        ('See<ph type="fnote">{<sub>A note.</sub>}</ph> this.', "See this."),
    ],
)
def test_tmx_loses_its_formatting_and_keeps_its_variables_and_its_words_apart(read, segment, text):
    assert read(tmx([(segment, "x")], quote=str)) == [(text, "x")]


@pytest.mark.parametrize(
    ("content", "flag", "options"),
    [
        (tsv((a, b, a + b) for a, b in PAIRS), "`data.columns", {"columns": ("1", "2")}),
        (tsv([*PAIRS[:2], (*PAIRS[2], "more")]), "line 3: 3 columns.*`data.columns", {"columns": ("1", "2")}),
        (tsv([("left", "right"), *PAIRS]), "line 1.*`data.header", {"header": True}),
        (tsv([("left", "right"), *PAIRS]), "`data.header", {"columns": ("Left", "Right")}),
        (tmx([(a, b, b) for a, b in PAIRS], ("en", "de", "fr")), "`data.langs", {"langs": EN_DE}),
        (tmx([(a, "x", b) for a, b in PAIRS], ("en", "de-AT", "de-CH")), "`data.langs", {"columns": ("en", "de-CH")}),
        (jsonl({"q": a, "note": a, "a": b} for a, b in PAIRS), "`data.columns", {"columns": ("q", "a")}),
        (table(PAIRS, ";").replace(";E", "; E"), "`data.format=csv`", {"format": "csv"}),
    ],
    ids=range(8),
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(read, content, flag, options):
    with pytest.raises(InputError, match=flag):
        read(content)
    assert read(content, **options) == PAIRS


def test_no_header_keeps_a_first_row_that_looks_like_one(read):
    assert read(tsv([EN_DE, *PAIRS]), header=False) == [EN_DE, *PAIRS]


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (["", "x\n"], {}, "one is empty"),
        (["\n\n", "\n"], {}, "no sentence pairs"),
        (["en,de\n"], {}, "no sentence pairs"),
        (["a\n"] * 3, {}, "3 were given"),
        (["Hello, world.\nYes, please.\n"], {}, "give a file for each side"),
        (["Hello.\nWait; I come.\nBye.\n"], {"suffix": ".csv"}, "give a file for each side"),
        ([SGML.format("<seg>a</seg>")], {}, "one side"),
        ([SGML.format("<seg>a\n<seg>b</seg>"), "x\ny\n"], {}, "line 4: <seg>"),
        ([SGML.format("<seg>a"), "x\n"], {}, "line 4: .*truncated"),
        ([tsv(PAIRS)] * 2, {"suffix": ".tsv"}, "two tables"),
        ([tmx(PAIRS)] * 2, {}, "holds TMX"),
        ([tmx(PAIRS)], {"langs": ("en", "fr")}, "`data.langs=en-fr` does not pick two of 'en', 'de'"),
        ([tsv(PAIRS)], {"columns": ("1", "3")}, "`data.columns=1,3`"),
        ([tsv(PAIRS)], {"format": "xls"}, "unknown `data.format`"),
        (['en,de\na,x\n"b,y\nc,z\n'], {}, "line 3: bad CSV quoting"),
        (['{"en": "a", "de": "x"}\n{"en": "b"\n'], {}, "line 2: JSON"),
        (['{"en": "a", "de": "\\ud83d"}\n'], {}, "line 1: JSON"),
        (['{"en": ' + "[" * 100_000], {}, "line 1: JSON"),
        (['[{"en": "a", "de": "x"}]'], {"format": "jsonl"}, "`data.format=json`"),
        (['<?xml version="1.0"?><svg/>'], {}, "neither TMX"),
        (['<?xml version="1.0"?><xliff/>'], {}, "no sentence pairs"),
        ([b"PAR1\x15\x04\x15"], {}, "truncated, damaged or unreadable Parquet"),
        ([tmx([("<hi>" * 500 + "</hi>" * 500, "x")], quote=str)], {}, "nested"),
        (["a\t" * 20_000], {}, "limit of 16,384 columns"),
        (['{"source": ["a", "b"], "target": "x"}'], {}, "line 1: the source, 'source', is a list"),
        ([tmx(PAIRS)[:-20]], {}, "line 2: invalid or truncated XML"),
        ([tmx(PAIRS, prologue='<!DOCTYPE tmx [<!ENTITY a "b">]>')], {}, "entity declarations"),
        ([tmx([("&nbsp;", "x")], quote=str)], {}, "undefined XML entity &nbsp;"),
        ([tmx([("a" * 1_200_000, "x")])], {}, "limit of 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_message_with_its_cause(read, contents, options, message):
    with pytest.raises(InputError, match=message):
        read(*contents, **options)


def test_a_tmx_on_one_line_may_exceed_the_line_limit(read):
    assert len(read(tmx([("a" * 3000, "b" * 3000)] * 200))) == 200


sentence = st.text("ab é😀\"',;|&<>\\{}", max_size=12).map(lambda text: (text + ".").strip())


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.tuples(sentence, sentence), min_size=1, max_size=6))
def test_written_pairs_are_read_back_from_every_format(read, pairs):
    sources, targets = zip(*pairs, strict=True)
    sgml = SGML.format("".join(f"<seg>{escape(source)}</seg>\n" for source in sources))
    assert read(sgml, "\n".join(targets)) == pairs
    assert read(tsv([EN_DE, *pairs]), format="tsv") == pairs
    assert read(table([EN_DE, *pairs])) == read(table([EN_DE, *pairs], ";")) == pairs
    assert read(jsonl({"en": a, "de": b} for a, b in pairs)) == read(tmx(pairs)) == pairs


@pytest.mark.slow
def test_damaged_files_raise_nothing_but_one_line_input_errors(read):
    rng = random.Random(0)
    seeds = [form.encode() if isinstance(form, str) else form for form in ONE_FILE.values()]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(zipfile.ZipInfo("a"), seeds[0], zipfile.ZIP_DEFLATED)
    seeds += [gzip.compress(seeds[0], mtime=0), bz2.compress(seeds[0]), lzma.compress(seeds[0], preset=0)]
    seeds += [archive.getvalue(), SGML.format("<seg>a &#38; b</seg>\n<seg>c</seg>").encode()]
    for _ in range(2000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 4)):
            at, other = rng.randrange(len(data) + 1), rng.choice(seeds)
            insert = rng.choice([b"", rng.randbytes(1), *(bytes([b]) for b in b'"\t\n\r,<'), other[at : at + 9]])
            data[at : at + rng.choice([0, 1, 1, 5, 500])] = insert
        options = {
            "format": rng.choice([None] * 12 + list(FORMATS)),
            "encoding": rng.choice([None] * 6 + ["cp1252", "utf-16", "shift_jis"]),
            "langs": rng.choice([None, EN_DE]),
            "columns": rng.choice([None, None, ("2", "1"), EN_DE]),
            "header": rng.choice([None, None, True, False]),
        }
        try:
            read(*[bytes(data)] * rng.choice([1, 1, 2]), suffix=rng.choice(["", ".csv"]), **options)
        except InputError as error:
            assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("names", "count", "first"),
    [
        (["formats/tico19.en-fr.tmx"], 3071, "depuis combien"),
        (["formats/tatoeba.en-hi.txt"], 300, "वाह!"),
        (["formats/hf-wmt16-sample.en-ro.json"], 10, "Componenţa"),
        (["wmt/newstest2014-deen-src.de.sgm", "wmt/newstest2014-deen-ref.en.sgm"], 3003, "Gutach: Increased"),
        (["wmt/news-commentary.10k.en.gz", "wmt/news-commentary.10k.de.gz"], 10000, "SAN FRANCISCO – Es"),
        (["multi30k/train.en.gz", "multi30k/train.de.gz"], 29000, "Zwei junge"),
    ],
)
def test_real_corpora_are_read_whole(real_data, names, count, first):
    pairs = list(read_corpus([str(real_data / name) for name in names]))
    assert len(pairs) == count and pairs[0].target.startswith(first)


@pytest.mark.parametrize("form", ["tsv", "\t", ",", ";"])
def test_real_sentences_survive_tables_without_a_header(real_data, read, form):
    pairs = list(read_aligned([str(real_data / f"wmt/newstest2013.{lang}") for lang in EN_DE]))
    assert read(tsv(pairs) if form == "tsv" else table(pairs, form)) == pairs
