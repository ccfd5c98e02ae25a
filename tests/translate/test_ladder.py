"""The check of each finished sentence, and what is done about its faults. The model is a script."""

import functools
import io
import random
import re
from unittest import mock

import numpy as np
import pytest
import sentencepiece

import t2t_jax
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.search.search import WILDCARD
from t2t_jax.text.alignment import Attention, Stretch
from t2t_jax.text.draft import Draft
from t2t_jax.text.forcing import plan_forcing
from t2t_jax.text.glossary import Glossary, is_form_of
from t2t_jax.text.masking import Masker
from t2t_jax.text.spelling import Speller
from tests.support import SMALL, small_model

WORDS = {"the": "das", "house": "Haus", "is": "ist", "red": "rot", "wrong": "falsch", "right": "richtig"}
WORDS |= {"folder": "Ordner", "directory": "Verzeichnis", "open": "geöffnet", "this": "dies", "files": "Dateien"}
TEXT = " ".join(
    [*WORDS, *WORDS.values(), "öffnen änderungen über Israel The Das 0123456789 .,:;!?-\"'$%[]()_ Xx Y Z Q"]
)


@functools.cache
def lossy_vocabulary():
    """As T5's, it folds characters, has no bytes, and lacks Ä and Ö."""
    model = io.BytesIO()
    letters = "a b c d e f g h i j k l m n o p q r s t u v w x y z ä ö ü".upper().replace("Ä Ö", "ä ö")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT, letters, letters.lower()] * 3),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": 400, "hard_vocab_limit": False, "character_coverage": 1.0},
        **{"eos_id": 0, "unk_id": 1, "bos_id": -1, "minloglevel": 2},
    )
    return t2t_jax.Vocabulary(model.getvalue())


def word_for_word(text):
    text = re.sub(r"[^\W\d]+", lambda word: WORDS.get(word[0].lower(), word[0]), text)
    return text[:1].upper() + text[1:]


@pytest.fixture
def make(scripted):
    settings = {"data.max_length": 200}
    return functools.partial(
        scripted, function=word_for_word, vocabulary=lossy_vocabulary(), dictionary=WORDS, settings=settings
    )


def first_sentence_only(text):
    return word_for_word(re.split(r"(?<=[.;]) ", text)[0])


@pytest.mark.parametrize(
    "line",
    [
        '"The house is red. This is wrong. The folder is open," she said.',
        "She said: “The house is red. This is wrong.” (This is right. The house is open.)",
        "The '90s house is red. This is wrong. The doctors' house is open.",
        'The 5" folder is red. This is wrong. The 6" folder is right.',
        "'The house is red. This is wrong.'",
        "The house is red; This is wrong in the open folder",
    ],
)
def test_every_sentence_is_translated_and_its_quotes_are_kept(make, line):
    model, _ = make(function=first_sentence_only)
    [found] = model.translate([line])
    assert found.lower() == word_for_word(line).lower()


@pytest.mark.parametrize(
    "line",
    [
        *("The house is 10³ red.", "The house is 1½ red.", "The house is 20 m² and H₂O.", "The house™ is red."),
        *("The house is 5 µg at 20 °C.", "The house is ≤ red → wrong.", "The house is 你好 and Peña."),
        *("12\tThe house is red.", "Hello $1, the house is $2 red.", "The house[1] is red.", "Hello __name__"),
        *("The house\\r\\nis red.", "The house is 10\u00a0euros, Mr.\u00a0Smith.", "The house is --open or -f."),
        *("The house is <%= user.name %> and {{ t('a', {n: 1}) }}.", "The x<sub>i</sub> is H<sub>2</sub>O."),
        *("The house is house_files and files.red.", "The house is %<name>s.", "The house is… red."),
    ],
)
def test_what_a_vocabulary_would_fold_or_a_model_translate_comes_through(make, line):
    model, _ = make(dictionary=WORDS | {"house™": "Haus"})
    expected = (
        line.replace("The", "Das")
        .replace(" house", " Haus", 1)
        .replace("is ", "ist ")
        .replace("is…", "ist…")
        .replace(" the", " das")
    )
    assert model.translate([line]) == [expected.replace(" red", " rot").replace("wrong", "falsch")]


@pytest.mark.parametrize(
    ("line", "written", "expected"),
    [
        ("The house is 1985.", "Das Haus ist 19.", "Das Haus ist 1985."),
        ("The house is €30.", "Das Haus ist.", "Das Haus ist €30."),
        ("The house is 7.", "Das Haus ist 9.", "Das Haus ist 7."),
        ("The house is 3.5.", "Das Haus ist 35.", "Das Haus ist 3.5."),
        ("The house is 3.5.", "Das Haus ist 3,5.", None),
        ("The house is 1,200.", "Das Haus ist 1 200.", None),
        ("The house is 7.", "Das Haus ist sieben.", None),
        ("The house is $30.", "Das Haus ist 30 Dollar.", None),
        ("The house is 5:30 pm.", "Das Haus ist 17.30 Uhr.", None),
    ],
)
def test_the_sources_digits_are_kept_however_they_are_separated(make, line, written, expected):
    model, seen = make(function=lambda text: "Das Haus ist 6." if text == "The house is 6." else written)
    assert model.translate([line]) == [expected or written] and len(seen) == 1 + bool(expected)


@pytest.mark.parametrize(
    ("line", "written", "expected"),
    [
        ("The house is 1985.", "Das Haus ist 1958.", "Das Haus ist 1985."),
        ("The house is 1,697 in 2001.", "Das Haus ist 1.997 in 2001.", "Das Haus ist 1.697 in 2001."),
        ("The house is 1990s.", "Das Haus ist 90er.", "Das Haus ist 1990er."),
    ],
)
def test_a_number_that_is_nearly_right_is_repaired_without_another_search(make, line, written, expected):
    model, seen = make(function=lambda _: written)
    assert model.translate([line]) == [expected] and seen == [line]


def test_a_converted_measure_does_not_get_the_sources_digits(make):
    model, _ = make(function=lambda text: "Das Haus ist 160 km." if "100" in text else "Das Haus ist 6 Meilen.")
    assert model.translate(["The house is 100 miles."]) == ["Das Haus ist 100 Meilen."]


def test_quotes_that_the_model_drops_go_around_their_own_words(make):
    model, _ = make(function=lambda text: word_for_word(text.replace('"', "")))
    lines = ['The "red house" is wrong.', 'The "house" is <b>red</b>."', '"The <b>house" is</b> red.']
    assert model.translate(lines) == [
        'Das "rot Haus" ist falsch.',
        'Das "Haus" ist <b>rot</b>."',
        '"Das <b>Haus" ist</b> rot.',
    ]


@pytest.mark.parametrize(
    ("language", "written"), [("de", "Öffnen das Haus."), ("de", "Das Änderungen ist Peña."), ("fr", "Das Israël.")]
)
def test_a_word_has_no_hole_where_the_model_wrote_its_unknown_token(make, caplog, language, written):
    model, _ = make(function=lambda _: written, settings={"data.langs": f"en-{language}"})
    line = "The house is Peña." if "Peña" in written else "The house."
    assert model.translate([line]) == [written] and not caplog.text


def test_a_hole_that_nothing_mends_keeps_the_source_and_says_so(make, caplog):
    model, seen = make(function=lambda _: "Das Hażs.", settings={"data.langs": "en-pl"})
    assert model.translate(["", "The house."]) == ["", "The house."] and len(seen) == 2
    assert "line 2: some text is left as it is" in caplog.text


@pytest.mark.parametrize("placeholder", ["%d", "%(n)d", "%1$.2f", "{count}", "{0:d}", "{{ fileCount }}"])
def test_a_numbers_stand_in_is_a_number(make, placeholder):
    model, seen = make()
    assert model.translate([f"{placeholder} files, {{account}}"]) == [f"{placeholder} Dateien, {{account}}"]
    assert seen == ["6 files, X"]


def test_what_was_in_lower_case_is_never_put_in_capitals(make):
    model, _ = make()
    lines = ["THE HOUSE IS 100 mW", "THE FOLDER IS 5 mg"]
    assert model.translate(lines) == ["DAS HAUS IST 100 mW", "DAS ORDNER IST 5 mg"]


def test_a_model_that_knows_its_words_with_capitals_sees_names_and_shouting_as_written():
    text = "dear bill gates use the code summer sale and who meet in us " + " ".join(WORDS)
    speller = Speller(t2t_jax.train_vocabulary([text, text.title(), "NATO AND THE WHO MEET IN US"] * 3, 600), "en")
    for line in ("Dear Bill Gates,", "Use the code SUMMER SALE.", "NATO AND THE WHO MEET IN THE US"):
        assert not speller.respell(line).words


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("This is <del>wrong</del> <ins>right</ins>.", "Dies ist <del>falsch</del> <ins>Richtig</ins>."),
        ("This is<img src='a.png'><b> wrong</b>", "Dies ist<img src='a.png'> <b>falsch</b>"),
    ],
)
def test_a_pair_of_tags_never_takes_an_unrelated_word(make, line, expected):
    model, _ = make(function=lambda text: word_for_word(text.replace(" right", "")))
    assert model.translate([line]) == [expected]


@pytest.mark.parametrize(
    ("line", "terms", "expected"),
    [
        ("The folder is open.", {"open": "öffnen"}, "Das Ordner ist geöffnet."),
        ("The house is red.", {"House": "Heim", "Red": "Rubin"}, "Das Haus ist rot."),
        ("This is folder.txt", {"folder": "Mappe"}, "Dies ist folder.txt"),
        ("The folder is the directory.", {"folder": "Verzeichnis"}, "Das Verzeichnis ist das Verzeichnis."),
        ("The house is red.", {"house": "Ödland"}, "Das Ödland ist rot."),
    ],
)
def test_a_term_stands_for_its_own_word_in_any_of_its_forms(make, line, terms, expected):
    model, _ = make()
    assert model.translate([line], glossary=terms) == [expected]


def answering(model, *searches):
    """Makes each search give the next list of hypotheses. Returns the patch, and the prefixes that were forced."""
    answers, prefixes = iter(searches), []

    def search_ids(network, search, requests):
        prefixes.append(requests[0].prefix)
        rows = model.vocabulary.encode(next(answers))
        ids = np.array([row + [0] * (100 - len(row)) for row in rows])
        scores = -1.0 - np.arange(len(rows))
        return [(0, t2t_jax.Hypotheses(ids, np.array(list(map(len, rows))), scores, scores))]

    return mock.patch("t2t_jax.decode.batching.search_ids", search_ids), prefixes


@pytest.mark.parametrize(
    ("hypotheses", "expected"),
    [
        (["Ein rot Heim sind falsch."], "Ein rot Heim sind falsch."),  # The words around it may agree with it.
        (["Ein rot Heim ist."], "Ein rot Heim ist falsch."),
        (["Ein rot Heim ist falsch und richtig."], "Ein rot Heim ist falsch."),
        (["Ein rot Heimbrrr ist falsch.", "Das rot Heim ist falsch."], "Das rot Heim ist falsch."),
    ],
)
def test_a_forced_term_costs_no_other_word(make, hypotheses, expected):
    model, _ = make()
    patch, _ = answering(model, ["Das rot Haus ist falsch."], hypotheses)
    with patch:
        assert model.translate(["The red house is wrong."], glossary={"house": "Heim"}) == [expected]


def test_the_article_is_chosen_again_if_it_agreed_with_a_compound_that_the_model_made_up(make):
    model, _ = make(dictionary=WORDS | {"job": "Arbeit"})
    patch, prefixes = answering(model, ["Das Arbeit ist rot."], ["Das Auftragswerk ist rot."], ["Der Auftrag ist rot."])
    with patch:
        assert model.translate(["The job is red."], glossary={"job": "Auftrag"}) == ["Der Auftrag ist rot."]
    assert prefixes[2][0] == WILDCARD and model.vocabulary.decode(prefixes[2][1:]) == "Auftrag ist"


@pytest.mark.parametrize(
    ("hypothesis", "expected"),
    [
        ("Das Mappenhaus ist falsch.", "Das Mappenhaus ist falsch."),
        ("Das Mappe im Haus ist richtig.", "Das Mappe im Haus ist falsch."),
        ("Das Mappe ist falsch.", "Das Ordnerhaus ist falsch."),
    ],
)
def test_the_other_half_of_a_compound_is_kept_or_the_term_is_left_out_with_a_warning(
    make, caplog, hypothesis, expected
):
    model, _ = make(dictionary=WORDS | {"folder": "Ordnerhaus", "house": "Ordnerhaus"})
    patch, _ = answering(model, ["Das Ordnerhaus ist falsch."], [hypothesis])
    with patch:
        assert model.translate(["The house of a folder is wrong."], glossary={"folder": "Mappe"}) == [expected]
    assert ("line 1: the term 'Mappe' is not used" in caplog.text) == ("Mappe" not in expected)


def test_a_term_replaces_only_its_own_part_of_a_word_with_hyphens():
    masked = Masker(None, Glossary([("citizenship", "Pass")], "en"), False, bool).mask("US citizenship", (), "")
    attention = Attention(np.eye(2), np.array([[0, 2], [2, 13]]), np.array([[0, 3], [3, 15]]))
    draft = Draft(masked, Stretch(masked.shown, "US-Bürgerschaft", []), "de", attention)
    assert plan_forcing(draft, *draft.missing_terms, settled=0).prefix == "US-Pass"


def test_forms_of_a_term_are_told_from_other_spellings():
    assert all(is_form_of(*pair) for pair in [("öffnen", "offen"), ("Haus", "Häusern"), ("ouvrir", "ouvert")])
    assert all(is_form_of(*pair) for pair in [("Tag", "Tages"), ("Tag", "Wahltag"), ("Visionen", "Vision")])
    assert not any(is_form_of(*pair) for pair in [("colour", "color"), ("Rad", "Grad"), ("Ordner", "Ordnung")])
    assert not is_form_of("Richterin", "Richter")


KEPT = [
    *("https://a.org/x?y=1", "ann@b.org", "{name}", "%(n)d", "`a.b()`", "<br>", "<b>dog</b>", "😀", "--force"),
    *("10³", "1½", "m²", "™", "→", "±", "§", "1985", "40213", "77", "#4711", "max_size", "notes.txt", '"dog"'),
]


def with_random_things(rng, sentence):
    words, things = sentence.split(), rng.sample(KEPT, rng.randint(1, 3))
    for thing in things:
        words.insert(rng.randint(0, len(words) - 1), thing)
    return " ".join(words), things


def assert_all_are_kept(model, sentences, **options):
    rng = random.Random(0)
    lines, things = zip(*(with_random_things(rng, sentence) for sentence in sentences), strict=True)
    outputs = model.translate(lines, **options)
    for line, own, output in zip(lines, things, outputs, strict=True):
        plain = re.sub(r"(?<=\d)[. ](?=\d{3})", "", re.sub("[„“”«»]", '"', output))
        for part in (part for thing in own for part in thing.split("dog")):
            assert max(output.count(part), plain.count(part)) >= line.count(part), (line, output)
    return sum(map(str.__ne__, lines, outputs)) / len(lines)


@pytest.fixture
def news(real_data):
    lines = (real_data / "wmt" / "newstest2013.en").read_text("utf-8").split("\n")
    return [line for line in lines if 30 < len(line) < 90][:100]


def test_random_spans_symbols_numbers_and_quotes_survive_a_model_that_writes_noise(make, news):
    rng = random.Random(0)
    noise = [*TEXT.split(), "6", "66", "X", "<b>", "ż", ".", '"']
    model, _ = make(function=lambda text: " ".join(rng.choices(noise, k=rng.randint(0, 12))))
    assert assert_all_are_kept(model, news) > 0.5


@pytest.mark.slow
def test_they_survive_random_weights_and_a_trained_model(translator):
    sources = [source for source, _ in demo_pairs("test")[:60]]
    config = t2t_jax.Config(model=SMALL, data={"max_length": 128}, decode={"max_extra_length": 5})
    untrained = t2t_jax.Translator(config, translator.vocabulary, small_model(len(translator.vocabulary))[1])
    assert assert_all_are_kept(untrained, sources) > 0.5 and assert_all_are_kept(translator, sources) > 0.9


@pytest.fixture(scope="module")
def t5():
    hub = pytest.importorskip("huggingface_hub")
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False):
        try:
            hub.hf_hub_download("google-t5/t5-small", "config.json")
        except hub.errors.LocalEntryNotFoundError as error:
            pytest.skip(f"Hugging Face cannot be reached ({error.__cause__})")
        return t2t_jax.import_model("google-t5/t5-small", langs="en-de")


@pytest.mark.slow
def test_they_survive_t5(t5, news):
    assert assert_all_are_kept(t5, news) > 0.95


@pytest.mark.slow
def test_t5_keeps_what_the_user_wrote(t5):
    expected = {
        "The tank holds 10³ litres.": "Der Tank hält 10³ Liter.",
        "Your changes were saved.": "Ihre Änderungen wurden gespeichert.",
        "Dear Bill Gates,": "Liebe Bill Gates,",
        "MAXIMUM POWER IS 100 mW": "HÖCHSTLEISTUNG IST 100 mW",
        "NATO AND THE WHO MEET IN THE US": "DIE NATO UND DIE WHO TREFFEN SICH IN DEN USA",
        "THE WHO WARNS THE US ABOUT INFECTIONS": "DIE WHO WARNT DIE USA VOR INFEKTIONEN",
        "%d files were deleted.": "%d Dateien wurden gelöscht.",
        "I have seen the house[1].": "Ich habe das Haus[1] gesehen.",
        "Read our <a>privacy</a> <b>policy</b>": "Lesen Sie unsere <a>Datenschutz</a><b>richtlinie</b>",
        "Choose <i>red</i><i>green</i><i>blue</i> now.": "Wählen Sie jetzt <i>rot</i> <i>grün</i> <i>blau</i>.",
    }
    assert t5.translate(expected) == list(expected.values())


@pytest.mark.slow
def test_t5_writes_around_a_term(t5):
    terms = {"job": "Auftrag", "account": "Benutzerkonto", "backup": "Datensicherung", "thread": "Thread"}
    expected = {
        "The job queue is empty.": "Die Auftragswarteschlange ist leer.",
        "Your account password is wrong.": "Ihr Benutzerkonto-Passwort ist falsch.",
        "The backup folder is full.": "Der Datensicherungsordner ist voll.",
        "The job is done.": "Der Auftrag ist erledigt.",
        "I have a job.": "Ich habe einen Auftrag.",
        "Thread safety is important.": "Die Thread-Sicherheit ist wichtig.",
    }
    assert t5.translate(expected, glossary=terms) == list(expected.values())
