"""A vocabulary of each kind takes a new language, and keeps what it had."""

import functools
import io
import json

import numpy as np
import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import t2t_jax
from t2t_jax import Config, InputError
from t2t_jax.base.lines import read_lines
from t2t_jax.config import CorpusConfig, DataConfig
from t2t_jax.convert.fine_tuning import ready_to_train
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.data.growing import Text, add_pieces, add_tags
from t2t_jax.data.marian_vocab import MarianVocabulary
from t2t_jax.data.t5_vocab import T5Vocabulary
from t2t_jax.store.model_folder import Trained
from tests.convert.support import load_peer, random_translator, run_ctranslate2
from tests.support import RELATIVE

ENGLISH, GERMAN = map(list, zip(*demo_pairs("test")[:200], strict=True))
NEW = [" ".join(word[::-1] for word in line[:-1].lower().replace("u", "ũ").split()) + "." for line in GERMAN]
TEXTS = [Text("source", "en", ENGLISH), Text("target", "de", GERMAN), Text("target", "bzd", NEW)]
BOTH_PAIRS = [CorpusConfig(files="a", langs="en-de"), CorpusConfig(files="b", langs="en-bzd")]
START = DataConfig(langs="en-de")
KINDS = ["ours", "t5", "marian"]


def unigram(sentences, **options):
    options |= {"vocab_size": 90, "hard_vocab_limit": False, "character_coverage": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=(model := io.BytesIO()), **options
    )
    return model.getvalue()


@functools.cache
def old(kind):
    if kind == "ours":
        return t2t_jax.train_vocabulary(ENGLISH + GERMAN, 400)
    if kind == "t5":
        return T5Vocabulary.of(unigram(ENGLISH + GERMAN, pad_id=0, eos_id=1, unk_id=2, bos_id=-1), 100, "in der:", {})
    models = unigram(ENGLISH), unigram(GERMAN)
    pieces = dict.fromkeys(["</s>", "<unk>", *(x for each in models for x in t2t_jax.Vocabulary(each).pieces), "<pad>"])
    return MarianVocabulary(*models, json.dumps({piece: i for i, piece in enumerate(pieces)}).encode())


@functools.cache
def grown(kind):
    return add_pieces(add_tags(old(kind), BOTH_PAIRS, START), TEXTS, ["en", "de"], 40)


def tokens(vocabulary, lines, side="target"):
    return np.concatenate(vocabulary.encode(lines, side))


@pytest.mark.parametrize("kind", KINDS)
def test_the_new_language_gets_its_characters_and_fewer_tokens_and_old_ids_keep_their_meaning(kind):
    before, after = old(kind), grown(kind)
    assert after.pieces[: len(before)] == before.pieces and set(before.banned_ids) <= set(after.banned_ids)
    assert len(after) == len(before) + 40 + (1 if kind == "t5" else 2)  # T5's prefix stands for the old target's tag
    assert "ũ" in after.pieces and [after.decode(ids) for ids in after.encode(NEW, "target")] == NEW
    assert len(tokens(after, NEW)) < 0.75 * len(tokens(before, NEW))
    for lines, side in ((ENGLISH, "source"), (GERMAN, "target")):
        assert np.mean(tokens(after, lines, side) >= len(before)) < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_without_tags_gets_one_for_each_target_and_can_grow_again(kind):
    assert set(grown(kind).tags) == {">>de<<", ">>bzd<<"} and grown(kind).needs_target_tag
    again = add_tags(grown(kind), [CorpusConfig(files="c", langs="en-el")], START)
    again = add_pieces(again, [Text("source", "el", ["ο σκύλος"])], ["en", "de", "bzd"], 8)
    assert again.pieces[: len(grown(kind))] == grown(kind).pieces and len(again) == len(grown(kind)) + 9
    [[tag, *ids]] = again.encode([">>el<< ο σκύλος"])
    assert again.pieces[tag].endswith(">>el<<") and again.unk_id not in ids and "ο" in again.pieces


def test_t5_keeps_its_prefix_for_its_own_target_and_never_gives_it_to_another():
    for corpora in (BOTH_PAIRS, BOTH_PAIRS[1:]):
        tagged = add_tags(old("t5"), corpora, START)
        assert tagged.encode([">>de<< a dog"]) == old("t5").encode(["a dog"])
        assert tagged.encode([">>bzd<< a dog"]) == [[100, *old("t5").encode(["a dog"], "target")[0]]]
        assert 100 in tagged.banned_ids


@pytest.mark.parametrize(("kind", "langs"), [("ours", "es-bzd"), ("marian", "es-bzd"), ("t5", "fr-deu")])
def test_one_pair_needs_no_tag(kind, langs):
    assert add_tags(old(kind), [CorpusConfig(files="a", langs=langs)], START).files == old(kind).files


def test_pieces_that_a_unigram_model_expects_to_meet_often_stay_apart():
    pieces = [{"piece": piece, "score": score} for piece, score in {"▁": -0.5, "a": -0.5, "x": -9}.items()]
    pieces += [{"piece": "<unk>", "type": "UNKNOWN"}, {"piece": "</s>", "type": "CONTROL"}]
    before = t2t_jax.Vocabulary(ModelProto(pieces=pieces).SerializeToString())
    assert add_pieces(before, [Text("source", None, ["a a a x"])], [], 1).pieces[5:] == ["▁x"]


def test_a_corpus_tag_is_added_to_our_vocabulary_and_refused_for_an_imported_one():
    corpora = [CorpusConfig(files="a", tag="bt")]
    assert add_tags(old("ours"), corpora, START).encode(["<bt> a"]) == [[400, *old("ours").encode(["a"])[0]]]
    with pytest.raises(InputError, match="leave the tag <bt> out"):
        add_tags(old("t5"), corpora, START)


def test_a_text_that_gives_too_few_pieces_draws_a_warning_and_digits_and_punctuation_stay_apart(caplog):
    more = add_pieces(old("ours"), [Text("source", None, ["ẽ, 11\0"])], [], 2**31 - 1)
    assert "supports only 3 of the 2147483647 new pieces" in caplog.text
    assert sorted(more.pieces[400:]) == ["1", "ẽ", "▁ẽ"]


@pytest.mark.parametrize("kind", KINDS)
def test_new_rows_start_from_the_pieces_that_they_replace(kind):
    before, after = old(kind), grown(kind)
    identity = np.eye(len(before), dtype=np.float32)
    embedding = {"table": identity, "output_table": 2 * identity, "bias": np.float32(range(len(before)))}
    rows = ready_to_train(Trained(Config(), before, {"embedding": embedding}), after).params["embedding"]
    table = rows["table"]
    assert table.dtype == np.float32 and (table[: len(before)] == identity).all()
    np.testing.assert_allclose(rows["output_table"], 2 * table)
    np.testing.assert_allclose(rows["bias"], table @ embedding["bias"], rtol=1e-5)
    assert table[len(before) :].max() < 1  # or two ids would have the same logit
    words = [piece for piece in after.pieces[len(before) :] if piece[0] == "▁" and piece[1:].isascii()]
    for word in filter(lambda piece: piece[1:].isalpha(), words):
        [[*parts, _]] = before.encode([word[1:]], "target")
        expected = 0.75 * identity[parts].mean(axis=0) + 0.25 / len(before)
        np.testing.assert_allclose(table[after.pieces.index(word)], expected, rtol=1e-5)
    assert len(words) > 5 and table[after.pieces.index("ũ"), before.pieces.index("u")] > 0.1


@pytest.mark.slow
def test_multi30ks_vocabulary_takes_bribri_and_splits_its_own_languages_as_before(real_data):
    def read(name):
        return list(read_lines(real_data / f"{name}.gz"))

    before = t2t_jax.train_vocabulary(read("multi30k/train.en") + read("multi30k/train.de"), 4000)
    texts = [Text(side, x, read(f"americasnlp/bzd/train.{x}")) for side, x in (("source", "es"), ("target", "bzd"))]
    after, bribri = add_pieces(before, texts, ["en", "de"], 1000), read("americasnlp/bzd/dev.bzd")
    assert len(tokens(after, bribri)) - len(bribri) < 2.5 * len(" ".join(bribri).split())
    assert np.mean(tokens(after, read("multi30k/val.en") + read("multi30k/val.de")) >= 4000) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_exports_of_a_grown_model_split_text_as_it_does(kind, tmp_path):
    shape = RELATIVE | {"start_id": 0} if kind == "t5" else {}
    ours, sources = random_translator(grown(kind), **shape), [f">>bzd<< {line}" for line in ENGLISH[:4]]
    ours.export(tmp_path / "hf", "transformers")
    tokenizer, _ = load_peer(tmp_path / "hf")
    back = t2t_jax.import_model(tmp_path / "hf").vocabulary
    assert tokenizer(sources).input_ids == back.encode(sources) == ours.vocabulary.encode(sources)
    assert tokenizer(text_target=NEW).input_ids == ours.vocabulary.encode(NEW, "target")
    _, _, target = run_ctranslate2(ours, tmp_path / "ct2")
    pieces = [[ours.vocabulary.pieces[i] for i in ids[:-1]] for ids in ours.vocabulary.encode(NEW, "target")]
    assert target.encode(NEW, out_type=str) == pieces


@pytest.mark.parametrize("kind", ["t5", "marian"])
def test_a_letter_that_got_a_piece_is_still_copied_where_the_model_writes_the_unknown_token(kind):
    before, source = old(kind), "The dog Øberg sees Muñoz."
    after = add_pieces(before, [Text(side, "nb", ["Øberg"] * 9) for side in ("source", "target")], ["en", "de"], 4)
    assert (before.unknown_characters(source), after.unknown_characters(source)) == ("Øñ", "ñ")
    [ids] = before.encode(["Der Hund Øberg sieht Muñoz."], "target")
    assert after.decode(ids, source) == "Der Hund Øberg sieht Muñoz."
    assert after.decode(ids, "The dog sees Ørsted.") == "Der Hund berg sieht Muoz."
