"""Capitals, invisible characters, markup, ICU messages and glossaries, with a model that is a dictionary."""

import functools
import json
import random
import re

import pytest
from lxml import etree

import t2t_jax
from t2t_jax import InputError
from t2t_jax.decode import scoring
from t2t_jax.text.glossary import Glossary
from t2t_jax.text.spelling import Speller
from tests.support import write_corpus

ENGLISH = "the a man rides sees red big bike dog dogs very with and who it tennis player street"
GERMAN = "der ein Mann fährt sieht rot groß Rad Hund Hunde sehr mit und wer es Tennisspieler Tennisspieler Straße"
WORDS = dict(zip(ENGLISH.split(), GERMAN.split(), strict=True))
TEXT = f"{ENGLISH} {GERMAN} The Der A Ein Mary Smith USA ışık ile bir İzmir می‌روم"


@functools.cache
def vocabulary_of(text=TEXT):
    """Each of these words is one piece."""
    return t2t_jax.train_vocabulary([text] * 3, 600)


def word_for_word(text):
    """Adjectives change places with their nouns, and two words that are translated alike become one."""
    text = re.sub(r"\b(red|big) (\w+)", r"\2 \1", text)
    text = re.sub(r"\w+", lambda word: WORDS.get(word[0].lower(), word[0]), text)
    text = re.sub(r"\b(\w\w+) \1\b", r"\1", text)
    return text[0].upper() + text[1:]


@pytest.fixture
def make(scripted):
    return functools.partial(scripted, function=word_for_word, vocabulary=vocabulary_of(), dictionary=WORDS)


def test_capitals_are_translated_in_ordinary_case_and_come_back(make):
    cases = [
        ("THE MAN SEES MARY SMITH. A BIG DOG.", "The man sees Mary Smith. A big dog.", None),
        ("THE BIG USA", "The big USA", "DER USA GROSS"),
        ("The Man Sees Mary with a Dog", "The man sees Mary with a dog", "Der Mann sieht Mary mit ein Hund"),
        ("Red Bike", "Red bike", "Rot Rad"),
        ("The man sees a RED BIKE.", "The man sees a red bike.", "Der Mann sieht ein RAD ROT."),
    ]
    for line, shown, expected in cases:
        model, seen = make()
        assert model.translate([line]) == [expected or "DER MANN SIEHT MARY SMITH. EIN HUND GROSS."]
        assert " ".join(seen) == shown


def test_acronyms_names_and_other_scripts_are_shown_as_written(make):
    lines = ["The WHO sees the NASA dog and the USA.", "Mary Smith", "Mary and Tom Smith", "我喜欢NBA", "A", "IT dogs"]
    model, seen = make()
    model.translate(lines)
    assert seen == lines


@pytest.mark.parametrize(
    "line",
    [
        *("NASA", "5 MB", "HTTP 404", "COVID-19", "AT&T", "BIG_DOG", "The man sees BIKE_2 and DOG.TXT with it."),
        *("Tom Street", "Mary saw Tom Big Street.", "Tom Red, Ann Bell, Jo Street, Al Gore", "나는 Red Bike 를 본다"),
    ],
)
def test_codes_and_names_are_not_taken_for_capitals_or_titles(line):
    assert not Speller(vocabulary_of(), "en").respell(line).words


def test_a_lone_word_in_capitals_stays_if_the_model_can_read_it():
    line = "The man sees a STREET with it."
    assert Speller(vocabulary_of(), "en").respell(line).words
    assert not Speller(vocabulary_of(f"{TEXT} STRE"), "en").respell(line).words


@pytest.mark.parametrize(
    ("language", "text", "line", "shown"),
    [
        ("de", TEXT, "DER MANN MIT STRASSE UND RAD", "Der Mann mit Straße und Rad"),
        ("en", TEXT, "Tom Jumps With Ann", "Tom jumps with ann"),
        ("de", TEXT, "Der Mann mit Bike", "Der Mann mit Bike"),
        ("tr", TEXT, "İZMİR İLE BİR IŞIK", "İzmir ile bir ışık"),
        ("en", TEXT.lower(), "THE MAN AND MARY", "the man and mary"),
        ("en", f"{ENGLISH.upper()} {TEXT}", "THE MAN AND TOM", "THE MAN AND TOM"),
    ],
)
def test_the_ordinary_spelling_is_that_of_the_language_and_of_the_training_text(language, text, line, shown):
    words = Speller(vocabulary_of(text), language).respell(line).words
    assert (" ".join(word.text for word in words) or line) == shown


def test_capitals_follow_the_target_language_and_spare_spans_and_the_prefix(make):
    model, _ = make(function=lambda text: "iyi bir X ışık", settings={"data.langs": "en-tr"})
    assert model.translate(["A {name} DOG"], prefixes=["iyi"]) == ["iyi BİR {name} IŞIK"]


@pytest.mark.parametrize("paper_bleu", [False, True])
def test_the_plain_path_shows_the_model_each_line_as_it_is_written(make, paper_bleu):
    lines = ["The Man Sees a Dog", "THE MAN SEES A D\u00adOG"]
    model, seen = make(settings={"decode.paper_bleu": paper_bleu})
    model.search(lines), model.translate(lines, split="long"), model.translate(lines[:1])
    assert seen == [*lines, *lines, "The man sees a dog"]


def test_a_parser_takes_no_glossary(make):
    parser, _ = make(function=str, settings={"data.task": "parsing"})
    with pytest.raises(InputError, match="a model for parsing takes no `glossary`"):
        parser.search(["The dog"], glossary={"dog": "Hund"})


def test_evaluate_scores_what_translate_writes(make, tmp_path):
    model, _ = make()
    line, terms = "THE MAN RI\u200bDES A RED BIKE.", {"bike": "Velo"}
    corpus = write_corpus(tmp_path, [(line, "DER MANN FÄHRT EIN VELO ROT.")])
    assert t2t_jax.evaluate(model, corpus, glossary=terms, split="sentences")["bleu"] == pytest.approx(100)


def test_invisible_characters_change_nothing_but_stay_in_what_is_copied(make):
    model, _ = make()
    noisy = "\ufeff- The m\u00adan.\u200b A\u200e d\u200co\u200dg\u2060 <!-- a\u00adb --> ri&shy;des."
    assert model.translate([noisy]) == ["- Der Mann. Ein Hund <!-- a\u00adb --> fährt."]


def test_joiners_stay_where_they_are_spelling():
    visible = Speller(vocabulary_of(), None).visible
    for text in ("می\u200cروم", "क्\u200dष", "അവന്\u200d", "👩🏽\u200d🚀", "🏳️\u200d🌈"):
        assert visible(f"{text}\u200f") == text
    khmer = "ខ្ញុំ\u200bទៅ"
    assert visible(khmer) == "ខ្ញុំទៅ" and Speller(vocabulary_of(khmer), None).visible(khmer) == khmer


@pytest.mark.parametrize(
    ("line", "shown", "expected"),
    [
        ("A <b>red</b> <i>bike</i>.", "A red bike.", "Ein <i>Rad</i> <b>rot</b>."),
        ("A ***red** bike* and ~~it~~.", "A red bike and it.", "Ein *Rad **rot*** und ~~es~~."),
        ("[_A man_](a.md) sees [it][1].", "A man sees it.", "[_Ein Mann_](a.md) sieht [es][1]."),
        ("A <b>red </b>bike 😀.", "A red bike.", "Ein Rad <b>rot</b> 😀."),
        ("A man<br>sees it<sup>1</sup>.", "A man sees it.", "Ein Mann<br>sieht es<sup>1</sup>."),
        ("A <g1>red</g1> <x2/> and <x3/>.", "A red X and Y.", "Ein <x2/> <g1>rot</g1> und <x3/>."),
        ("A <b>man. A red dog</b> sees.", "A man. A red dog sees.", "Ein <b>Mann. Ein Hund rot</b> sieht."),
        ("A &quot;d&#111;g&quot; &amp; it.", "A dog X it.", "Ein &quot;Hund&quot; &amp; es."),
        ("A <b>RED</b> BIKE, {a}.", "A red bike, X.", "EIN RAD <b>ROT</b>, {a}."),
        ("X sees {a} {b} {c} {d} {e}.", "X sees Y Z Q Y Z.", "X sieht {a} {b} {c} {d} {e}."),
        ("A man </i>and <name>.", "A man and X.", "Ein Mann </i>und <name>."),
        ("A man [1][2] sees a[i][j].", "A man sees a.", "Ein Mann [1][2] sieht ein[i][j]."),
        ("<video controls>A dog</video>", "A dog", "<video controls>Ein Hund</video>"),
    ],
)
def test_a_sentence_is_translated_whole_and_its_markup_follows_its_words(make, line, shown, expected):
    model, seen = make()
    assert model.translate([line]) == [expected] and " ".join(seen) == shown


@pytest.mark.parametrize(
    ("line", "written", "expected"),
    [
        ("A man sees {0} and it.", "Ein Mann sieht und es.", "Ein Mann sieht {0} und es."),
        ("A man sees {0}.", "X Ein Mann {1} sieht.", "{0} Ein Mann sieht."),
        ("%s sees %d.", "X sieht 6.", "%s sieht %d."),
        ("%s sees %d.", "6 sieht X.", "%s sees %d."),  # The two would swap their meanings.
        ("A https://a.org/x bike.", "Ein X-Rad.", "Ein https://a.org/x -Rad."),
        ("A {0} bike.", "Ein X-Rad.", "Ein {0}-Rad."),
        ("A <b>dog</b>.", "Ein <b> Hund</b> <x1/>", "Ein ‹b> <b>Hund</b>‹/b> ‹x1/>"),
        ("请看https://a.org/x了解。", "See X to learn.", "See https://a.org/x to learn."),
        ("Mary sees {0}.", "Mary看X。", "Mary看{0}。"),
    ],
)
def test_spans_survive_what_the_model_makes_of_them(make, line, written, expected):
    model, _ = make(function=lambda text: written, dictionary=WORDS | {"dog": "Hund‹/b>"})
    assert model.translate([line]) == [expected]


def test_the_model_runs_again_only_for_the_sentences_that_need_an_alignment(make, monkeypatch):
    model, _ = make()
    attention, aligned = scoring.attention, []
    monkeypatch.setattr(scoring, "attention", lambda *given: aligned.extend(given[1]) or attention(*given))
    lines = ["A dog.", "A DOG.", "<b>A dog.</b> 😀", "A man sees {0}.", "A <b>man</b>."]
    model.translate(lines)
    assert list(map(model.vocabulary.decode, aligned)) == ["A man."]


STRAY = ["*a", "a*", "`", "{", "}", "[", "](a)", "%s"]  # which may seem to make pairs of their own


def random_markup(rng, numbers, depth=0):
    parts = []
    for _ in range(rng.randint(1, 4)):
        choice, number = rng.random(), next(numbers)
        if choice < 0.35 and depth < 4:
            parts.append(f"<g{number}>{random_markup(rng, numbers, depth + 1)}</g{number}>")
        else:
            words = " ".join(
                rng.choices([*WORDS, "DOG", "7", "好", "dog.", "It", "&lt;", *STRAY], k=rng.choice([1, 2, 9]))
            )
            parts.append(f"<x{number}/>" if choice < 0.55 else words)
        parts.append(rng.choice(["", " ", " "]))
    return "".join(parts)


def structure(line):
    """Each tag's parent, and whether it has text."""
    tags = list(etree.fromstring(f"<line>{line}</line>".replace("&lt;", "§")).iterdescendants())
    return sorted((tag.tag, tag.getparent().tag, bool("".join(tag.itertext()).strip())) for tag in tags)


@pytest.mark.parametrize("dictionary", [WORDS, None])
def test_tags_keep_their_parents_and_their_text_whatever_the_model_writes(make, dictionary):
    rng = random.Random(0)

    def scramble(text):
        words = [*word_for_word(text).split(), "X", "<g1>", "</g2>", "<x3/>", "."]
        return " ".join(rng.choices(words, k=rng.choice([0, 1, 2, len(words)])))

    model, _ = make(function=scramble, dictionary=dictionary, settings={"data.max_length": 24})
    lines = [random_markup(rng, iter(range(10_000))) for _ in range(10)]
    for line, output in zip(lines, model.translate(lines, glossary={"dog": "Wau"}), strict=True):
        before, after = structure(line), structure(output)
        assert [tag[:2] for tag in after] == [tag[:2] for tag in before] and output.count("&lt;") == line.count("&lt;")
        assert all(now[2] for then, now in zip(before, after, strict=True) if then[2]), (line, output)


def test_pairs_may_be_nested_to_any_depth(make):
    model, _ = make()
    opening, closing = "<i>" * 1100, "</i>" * 1100
    assert model.translate([f"A {opening}red{closing} bike."]) == [f"Ein Rad {opening}rot{closing}."]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("{n, plural, one {# dog} other {# dogs}}", "{n, plural, one {# Hund} other {# Hunde}}"),
        (
            "A man sees {n,plural,offset:1 =0{it} other{{who, select, dog {# <b>red</b> dogs} other {'{' {a}}}}}.",
            "Ein Mann sieht {n,plural,offset:1 =0{Es} other{{who, select, dog {# Hunde <b>rot</b>} other {'{' {a}}}}}.",
        ),
        ("It sees `{n, plural, other {# dogs}}`.", "Es sieht `{n, plural, other {# dogs}}`."),
    ],
)
def test_an_icu_message_keeps_its_keys_and_its_branches_are_translated(make, line, expected):
    model, _ = make()
    assert model.translate([line]) == [expected]


def test_the_model_cannot_break_an_icu_message(make):
    model, _ = make(function=lambda text: "}l'6 #d'." if "6" in text else "{a} b.")
    assert model.translate(["{n, plural, one {a dog} other {# dogs}}"]) == ["{n, plural, one { b} other {l’# d’}}"]


def test_terms_are_the_longest_whole_words_in_any_script_and_one_with_a_capital_matches_only_so():
    pairs = [
        ("bike", "1"),
        ("red bike", "2"),
        ("red bike shop owner", "3"),
        ("straße", "4"),
        ("北京", "5"),
        ("कम", "6"),
    ]
    glossary = Glossary([*pairs, ("us", "7"), ("US", "8"), ("C++", "9")], None)
    text = "A RED  bike shop, bikes, e-bike, bike's STRASSE 在北京市 कमी कम US us C++ C"
    assert [(text[start:end], wanted) for start, end, wanted in glossary.find(text)] == [
        *(("RED  bike", "2"), ("bike", "1"), ("STRASSE", "4"), ("北京", "5"), ("कम", "6")),
        *(("US", "8"), ("us", "7"), ("C++", "9")),
    ]
    assert [term.start for term in Glossary([("IT", "EDV"), ("BIKE", "Rad")], None).find("It is IT, bike BIKE")] == [
        6,
        15,
    ]
    assert [term.start for term in Glossary([("ışık", "light")], "tr").find("IŞIK İŞİK")] == [0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("A dog rides a red bike.", "Ein Hund fährt ein Velo rot."),
        ("A <b>bike</b> and a BIKE.", "Ein <b>Velo</b> und ein VELO."),
        ("Very <i>big</i> dogs.", "Überaus Hunde <i>groß</i>."),  # "Hund" may have an ending
        ("A tennis player.", "Ein Tennisspieler."),
        ("A tennis man rides.", "Ein Tennisspieler Spiel fährt."),  # It is in a word that translates another.
        ("A dog with `bike` and https://a.org/bike.", "Ein Hund mit `bike` und https://a.org/bike."),
    ],
)
def test_a_wanted_term_takes_the_place_of_the_models_own(make, line, expected):
    model, _ = make()
    terms = {"bike": "Velo", "very": "überaus", "dogs": "Hund", "player": "Spieler", "man": "Spiel"}
    assert model.translate([line], glossary=terms) == [expected]


def test_each_part_of_a_long_sentence_gets_its_own_terms_and_capitals(make):
    model, seen = make(settings={"data.max_length": 24})
    [found] = model.translate([("VERY WHO bike " + "and it " * 6) * 2], glossary={"bike": "Velo"})
    assert len(seen) == 4 and found.count("SEHR WER Velo") == 2


def test_subtitles_that_are_taken_as_lines_keep_their_header_and_times(make):
    lines = ["WEBVTT", "00:01.000 --> 00:04.000 align:start", "00:00:01,000 --> 00:00:04,000 X1:40"]
    model, seen = make()
    assert model.translate(lines) == lines and not seen


def test_a_term_that_the_model_leaves_out_is_put_in(make):
    model, _ = make(function=lambda text: "Ein Mann sieht und es.")
    assert model.translate(["A man sees dogs and it."], glossary={"dogs": "Wau"}) == ["Ein Mann sieht Wau und es."]


@pytest.mark.parametrize("written", ["Ein Velo.", "Ein Rad.", "Ein [= Rad = Velo =]."])
def test_a_model_that_was_trained_on_terms_is_shown_them(make, written):
    model, seen = make(function=lambda text: written, settings={"train.augment": ["terms"]})
    assert model.translate(["A BIKE."], glossary={"bike": "Velo"}) == ["EIN VELO."]
    model.translate(["A bike" + " and a bike" * 4 + "."], glossary={"bike": "Velo"})  # Their marks would not fit.
    assert list(dict.fromkeys(seen)) == ["A [= bike = Velo =].", "A bike" + " and a bike" * 4 + "."]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("terms.tsv", "bike\tVelo\n"),
        ("terms.csv", "\ufeffde;note;en\r\nVelo;Swiss; bike \r\nWau;;dog\r\n"),
        ("terms.txt", "Term\tTranslation\nｂｉｋｅ\tVelo\n"),
        ("terms.tsv", "bike\tVelo\nbicycle\tVelo\ncycle\tVelo\n"),
        ("terms.csv", "en,de\nbike,Velo\nbicycle,Velo\ncycle,Velo\n"),
        ("terms.tsv", "bike\tVelo\tas the Swiss say\ndog\tWau\tonly for children\ncat\tMieze\t\n"),
        ("terms.tsv", "bike\tVelo\tas the Swiss say\ncycle\tVelo\tthe same again\nbicycle\tVelo\tand once more\n"),
        ("terms.csv", "1,bike,Velo\n2,dog,Wau\n"),
        ("terms.jsonl", '{"en": "bike", "de": "Velo"}\n'),
    ],
)
def test_a_glossary_is_read_like_a_corpus(make, tmp_path, name, text):
    (file := tmp_path / name).write_text(text, encoding="utf-8")
    model, _ = make()
    assert model.translate(["A bike."], glossary=file) == ["Ein Velo."]


@pytest.mark.parametrize(
    "text",
    [
        "as the Swiss say\tbike\tVelo\nonly for children\tdog\tWau\n",
        "bike\tas the Swiss say\tVelo\ndog\tonly for children\tWau\n",
        "noun\tbike\tVelo\nnoun\tdog\tWau\n",
        "Swiss\tbike\tVelo\n\tdog\tWau\n\tcat\tMieze\n",
    ],
)
def test_notes_are_not_taken_for_terms_or_translations(make, tmp_path, text):
    (file := tmp_path / "terms.tsv").write_text(text)
    with pytest.raises(InputError, match=r"has no header, and its first two columns.*start its table with a header"):
        make()[0].translate(["A bike."], glossary=file)


def test_a_faulty_glossary_names_its_line(make, tmp_path, caplog):
    model, _ = make()
    files = write_corpus(tmp_path, [("bike", "Velo"), ("dog", ""), ("bike", "Drahtesel")])
    assert model.translate(["A bike and a dog."], glossary=files) == ["Ein Velo und ein Hund."]
    assert "line 2: has an empty side" in caplog.text and "line 3: has a second translation" in caplog.text
    with pytest.raises(InputError, match="entry 1: a term is longer than the limit of 200 characters"):
        model.translate([], glossary={"a " * 101: "b"})
    (table := tmp_path / "terms.csv").write_text("fr,it,es\nchien,cane,perro\ncourir,correre,correr\n")
    with pytest.raises(InputError, match="start its table with a header"):
        model.translate([], glossary=table)


@pytest.mark.slow
def test_a_trained_models_own_attention_places_tags_and_terms(translator):
    lines = ["The small <b>dog</b> has seen the sisters.", "THE KING CAN <i>HEAR</i> THE HORSE."]
    first, second = translator.translate(lines, glossary={"sisters": "Nonnen"})
    assert "<b>Hund</b>" in first and "Nonnen" in first and second == "DER KÖNIG KANN DAS PFERD <i>HÖREN</i>."


@pytest.mark.slow
def test_the_commands_take_a_glossary_and_never_write_over_it(cli, trained, tmp_path):
    (terms := tmp_path / "terms.tsv").write_bytes("cats\tKätzchen\n".encode("cp1252"))
    source, reference = write_corpus(tmp_path, [("The dog sees the cats.", "Der Hund sieht die Kätzchen.")])
    (tmp_path / "train.de").write_bytes("Der Hund sieht die Kätzchen.\n".encode("cp1252"))
    flags = "--glossary", terms, "--encoding", "cp1252"
    assert cli("translate", trained, "--input", source, *flags).out.count("Kätzchen") == 1
    evaluate = "evaluate", trained, "--test", source, reference, "--json"
    assert json.loads(cli(*evaluate, *flags).out)["chrf"] > json.loads(cli(*evaluate, *flags[2:]).out)["chrf"]
    assert "would be lost" in cli("translate", trained, "--input", source, "--output", terms, *flags, status=2).err
    assert "only one of" in cli("translate", trained, "--glossary", "-", status=2).err
