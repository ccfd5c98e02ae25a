import functools
import gzip
import json
import subprocess
import sys
import unicodedata
from unittest.mock import Mock

import pytest
from sacrebleu.metrics import BLEU, CHRF

from t2t_jax.base.errors import InputError
from t2t_jax.tasks.bleu import moses_tokenize, score_translations

OUTPUT = ["Ein Hund rennt über das Gras.", "Zwei Männer stehen vor einem roten Haus."]
REFERENCE = ["Ein Hund rennt über das Gras.", "Eine Frau mit ½ Apfel sitzt auf einer Bank."]

tokenize_once = functools.cache(moses_tokenize)  # the WMT22 tests share their slowest step


def lines(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return tuple(data.decode().removesuffix("\n").split("\n"))


def wmt22(real_data, *names):
    return [lines(real_data / "bleu" / f"wmt22.{name}.de") for name in names]


def test_one_right_and_one_wrong_sentence_score_as_in_the_sacrebleu_command(tmp_path):
    for name, text in ("hyp", OUTPUT), ("ref", REFERENCE):
        (tmp_path / name).write_text("\n".join(text) + "\n", encoding="utf-8")
    command = [sys.executable, "-m", "sacrebleu", "ref", "-i", "hyp", "-m", "bleu", "chrf", "-w", "8"]
    printed = subprocess.run([*command, "--confidence"], cwd=tmp_path, capture_output=True, check=True)
    bleu, chrf = json.loads(printed.stdout)
    mean, half = bleu["confidence_mean"], bleu["confidence_var"]

    result = score_translations(OUTPUT, REFERENCE, confidence=True)
    assert 0 < result["bleu"] < 100
    assert json.loads(json.dumps(result)) == {
        "bleu": pytest.approx(bleu["score"]),
        "chrf": pytest.approx(chrf["score"]),
        "chrf++": pytest.approx(CHRF(word_order=2).corpus_score(OUTPUT, [REFERENCE]).score),
        "signature": bleu["signature"],
        "lines": 2,
        "bleu_interval": pytest.approx([max(mean - half, 0), min(mean + half, 100)]),
    }


def test_references_reach_the_scorer_untouched():
    long = " ".join(f"w{i}" for i in range(300))
    assert score_translations([long], [long])["bleu"] == pytest.approx(100)
    assert score_translations([long[: len(long) // 2]], [long])["bleu"] < 50
    assert score_translations(["a b c d 1⁄2"], ["a b c d ½"])["bleu"] < 99


@pytest.mark.parametrize("style", ["sacrebleu", "paper"])
def test_text_in_nfd_gets_the_score_of_nfc_and_a_signature_that_says_so(style):
    score = functools.partial(score_translations, style=style, lang="de")
    output, reference = ([unicodedata.normalize("NFD", line) for line in text] for text in (OUTPUT, REFERENCE))
    expected = {key: f"{x}|norm:nfc" if "signature" in key else x for key, x in score(OUTPUT, REFERENCE).items()}
    assert score(OUTPUT, reference) == score(output, REFERENCE) == expected
    assert expected["signature"].count("norm:") == 1


def test_any_of_several_references_may_match():
    result = score_translations(OUTPUT, REFERENCE, OUTPUT)
    assert result["bleu"] == pytest.approx(100)
    assert "nrefs:2" in result["signature"]


def test_blank_output_scores_zero_with_a_zero_interval():
    result = score_translations(["", ""], REFERENCE, confidence=True)
    assert (result["bleu"], result["bleu_interval"]) == (0, [0, 0])


@pytest.mark.parametrize("lang", ["zh", "zh-CN"])
def test_chinese_gets_its_own_tokenizer(lang):
    result = score_translations(["我喜欢吃红苹果"], ["我喜欢吃红草莓"], lang=lang)
    assert "tok:zh" in result["signature"]
    assert result["bleu"] > 0


def test_japanese_without_mecab_counts_characters_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    assert "tok:char" in score_translations(["猫が好きです"], ["犬が好きです"], lang="ja")["signature"]
    assert "sacrebleu[ja]" in caplog.text


@pytest.mark.parametrize("style", ["paper", "multi30k"])
def test_other_styles_are_labelled_and_keep_the_standard_score(style):
    output, reference = ["Ein Mann im T-Shirt liest ein Buch."], ["Ein Mann im T-Shirt liest EIN Heft."]
    standard = score_translations(output, reference, confidence=True)
    result = score_translations(output, reference, style=style, lang="de", confidence=True)
    assert result["style"] == style
    assert "not sacreBLEU" in result["signature"]
    assert (result["sacrebleu"], result["sacrebleu_signature"]) == (standard["bleu"], standard["signature"])
    assert result["sacrebleu_interval"] == standard["bleu_interval"]
    assert result["bleu"] > standard["bleu"]
    assert result["bleu_interval"] == pytest.approx([result["bleu"]] * 2, abs=1e-3)


def test_paper_style_is_not_smoothed():
    result = score_translations(["a b c x e"], ["a b c d e"], style="paper", lang="en")
    assert result["bleu"] == 0 < result["sacrebleu"]


def test_paper_style_splits_hyphens_without_overlap_and_the_last_full_stop():
    assert moses_tokenize(["„a-b-c“ usw. usw.", "Na…"], "paper", "de") == [
        "&quot; a ##AT##-##AT## b-c &quot; usw. usw .",
        "Na ...",
    ]


def test_multi30k_style_lowers_normalises_and_escapes():
    assert moses_tokenize(["Ein „T-Shirt“ – Rot."], "multi30k", "de") == ["ein &quot; t-shirt &quot; - rot ."]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((OUTPUT, REFERENCE, REFERENCE[:1]), {}, "2 hypotheses, but 1 lines in reference 2"),
        (([], []), {}, "no hypotheses"),
        ((OUTPUT,), {}, "no references"),
        ((OUTPUT, "ab"), {}, "list of lines"),
        ((OUTPUT, REFERENCE), {"style": "paper"}, "needs the target language"),
        ((OUTPUT, REFERENCE), {"style": "moses"}, "choose from sacrebleu, paper, multi30k"),
    ],
)
def test_mistakes_are_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        score_translations(*arguments, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "bleu", "chrf", "paper"),
    [("hyp.Online-B", 38.368524, 64.640103, 39.46), ("hyp.OpenNMT", 35.685104, 62.134863, 36.55)],
)
def test_wmt22_systems_get_their_known_scores(real_data, monkeypatch, system, bleu, chrf, paper):
    monkeypatch.setattr("t2t_jax.tasks.bleu.moses_tokenize", tokenize_once)
    result = score_translations(*wmt22(real_data, system, "ref.A"), style="paper", lang="de")
    assert (result["sacrebleu"], result["chrf"]) == pytest.approx((bleu, chrf), abs=1e-6)
    assert round(result["bleu"], 2) == paper


def test_wmt22_against_two_references_gets_its_known_score(real_data, monkeypatch):
    monkeypatch.setattr("sacrebleu.metrics.CHRF", Mock())  # slow, and has no known value here
    result = score_translations(*wmt22(real_data, "hyp.Online-B", "ref.A", "ref.B"))
    assert result["bleu"] == pytest.approx(52.315300, abs=1e-6)


def test_paper_style_counts_the_tokens_that_moses_does(real_data):
    texts = [tokenize_once(text, "paper", "de") for text in wmt22(real_data, "hyp.Online-B", "ref.A")]
    assert [len(" ".join(text).split()) for text in texts] == [40_388, 40_369]


def test_newstest2014_has_its_known_token_count(real_data):
    tokenize = BLEU().tokenizer
    assert sum(len(tokenize(x).split()) for x in lines(real_data / "wmt/newstest2014.en-de.de")) == 62_688


def test_multi30k_style_turns_the_raw_reference_into_the_published_one(real_data):
    raw = lines(real_data / "multi30k/test_2016_flickr.de.gz")
    published = lines(real_data / "multi30k/test_2016_flickr.lc.norm.tok.de")
    assert moses_tokenize(raw, "multi30k", "de") == list(published)


CHINESE, JAPANESE, THAI = ["我喜欢吃红色的苹果。"], ["私は赤いりんごが好きです。"], ["ฉันชอบกินแอปเปิ้ลสีแดง"]


@pytest.mark.parametrize(
    ("langs", "text"),
    [
        (["zho_Hans", "zho", "cmn_Hant", "ZH_tw", "yue", "Chinese"], CHINESE),
        (["ja", "jpn", "jpn_Jpan", "Japanese"], JAPANESE),
        (["th", "tha_Thai", "Thai"], THAI),
        (["km", "khm"], ["ខ្ញុំចូលចិត្តផ្លែប៉ោម"]),
        (["my", "mya_Mymr"], ["ကျွန်တော်ပန်းသီးကြိုက်တယ်"]),
    ],
)
def test_a_perfect_translation_without_spaces_scores_100_in_any_spelling_of_its_language(caplog, langs, text):
    for lang in langs:
        assert score_translations(text, text, lang=lang)["bleu"] == pytest.approx(100)
    assert "no spaces" not in caplog.text


@pytest.mark.parametrize(("text", "lang"), [(CHINESE, "zh"), (JAPANESE, "ja"), (THAI, "th")])
def test_without_a_language_a_script_without_spaces_picks_the_tokenizer(text, lang):
    assert score_translations(text, text) == score_translations(text, text, lang=lang)


def test_any_spelling_of_a_language_gives_the_same_moses_style():
    scores = [score_translations(OUTPUT, REFERENCE, style="paper", lang=lang) for lang in ("de", "deu_Latn", "German")]
    assert scores[0] == scores[1] == scores[2]


def test_tokenize_overrides_the_language():
    assert "tok:char" in score_translations(CHINESE, CHINESE, lang="zh", tokenize="char")["signature"]
    with pytest.raises(InputError, match=r"unknown `tokenize` 'words'; choose from .*13a"):
        score_translations(OUTPUT, REFERENCE, tokenize="words")


@pytest.mark.parametrize(
    ("text", "options", "warns"),
    [
        (CHINESE, {}, True),
        (THAI, {"lang": "en"}, True),
        (CHINESE, {"lang": "zh", "tokenize": "13a"}, True),
        (CHINESE, {"lang": "zh", "style": "paper"}, True),
        (["我 喜欢 吃 红色 的 苹果 。"], {"tokenize": "none"}, False),
        (OUTPUT, {}, False),
    ],
)
def test_text_without_spaces_under_a_word_tokenizer_draws_a_warning(caplog, text, options, warns):
    score_translations(text, text, **options)
    assert ("no spaces between its words" in caplog.text) == warns


@pytest.mark.parametrize("style", ["sacrebleu", "paper"])
def test_sentences_may_differ_in_their_number_of_references(style):
    result = score_translations(OUTPUT, REFERENCE, [None, OUTPUT[1]], style=style, lang="de", confidence=True)
    assert (result["bleu"], result["chrf"]) == pytest.approx((100, 100))
    assert "nrefs:var" in result["signature"]
