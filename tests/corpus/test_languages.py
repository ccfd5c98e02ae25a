import pytest

from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import (
    COMMON_CODES,
    from_tag,
    is_group,
    join_pair,
    language_code,
    nearest_tag,
    same_language,
    split_pair,
)


@pytest.mark.parametrize(
    ("code", "spellings"),
    [
        ("de", ["DE", "deu", "ger", "de_AT", "deu_Latn", "German", "Deutsch", "allemand", "German (Austria)"]),
        ("zh", ["zho", "cmn", "zho_Hans", "zh-TW", "中文", "Chinese (Simplified)", "Mandarin"]),
        ("pt", ["pt-BR", "por", "Brazilian Portuguese", "português"]),
        ("he", ["iw", "heb"]),
        ("no", ["nb", "nob_Latn"]),
        ("ar", ["arb_Arab"]),
        ("germany", ["Germany"]),
        ("modern", ["Modern"]),
    ],
)
def test_every_spelling_of_a_language_has_one_code(code, spellings):
    assert {language_code(spelling) for spelling in spellings} == {code}


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("pt", "pt_BR", True),
        ("pt-BR", "Portuguese (Brazil)", True),
        ("pt-PT", "pt-BR", False),
        ("zho_Hans", "zh-CN", True),
        ("zho_Hans", "zh-TW", False),
        ("zh", "zh-TW", True),
        ("srp_Latn", "srp_Cyrl", False),
        ("id", "ms", False),
    ],
)
def test_varieties_differ_only_in_what_both_state(one, other, same):
    assert same_language(one, other) == same_language(other, one) == same


@pytest.mark.parametrize(
    "pair",
    [
        "en de",
        "en pt-BR",
        "en pt-br",
        "pt-BR en",
        "en-US fr-CA",
        "en zh-Hant-TW",
        "en es-419",
        "eng_Latn zho_Hans",
        "a1 b2",
    ],
)
def test_langs_is_cut_between_its_two_tags(pair):
    assert split_pair(pair.replace(" ", "-")) == tuple(pair.split())


@pytest.mark.parametrize(
    ("langs", "message"), [("en", "such as en-de"), ("en,de", "such as en-de"), ("en-fr-ca", "en-fr_ca or en_fr-ca")]
)
def test_langs_that_is_not_one_pair_is_refused(langs, message):
    with pytest.raises(InputError, match=message):
        split_pair(langs)


def test_the_languages_of_an_imported_model_make_a_pair_if_they_are_tags():
    assert join_pair("eng", "zho") == "eng-zho" and join_pair("en", "pt-BR") == "en-pt_BR"
    assert join_pair(None, None) is None and join_pair("en", "ROMANCE") is None and join_pair("en", "de+nl") is None


MADLAD = ["bg", "bg_Latn", "fr", "fr_CA", "zh", "zh_Hant", "zh_Latn", "he", "iw", "pt_BR", "pt_PT"]


@pytest.mark.parametrize(
    ("wanted", "nearest"),
    [
        *[("zh-TW", "zh_Hant"), ("zho_Hant", "zh_Hant"), ("zh-CN", "zh"), ("zho_Hans", "zh"), ("Chinese", "zh")],
        *[("fra_Latn", "fr"), ("fr-FR", "fr"), ("fr-ca", "fr_CA"), ("bg-BG", "bg"), ("bul_Cyrl", "bg")],
        *[("heb", "he"), ("iw", "iw"), ("pt", None), ("de", None)],
    ],
)
def test_the_nearest_of_a_models_tags_is_taken_unless_two_are_as_near(wanted, nearest):
    assert nearest_tag(wanted, MADLAD) == nearest


def test_the_codes_that_are_not_looked_up_mean_what_the_registry_says():
    for code in COMMON_CODES:  # In capitals, it is looked up.
        assert (from_tag(code), is_group(code)) == (from_tag(code.upper()), is_group(code.upper()))
