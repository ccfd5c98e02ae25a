import doctest
import functools
import io
import json

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

import t2t_jax
from t2t_jax import InputError, Vocabulary, train_vocabulary
from t2t_jax.base.clean import clean
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.data.marian_vocab import MarianVocabulary
from t2t_jax.data.packing import build_batch
from t2t_jax.data.prepared import Prepared
from t2t_jax.data.word_vocab import WordVocabulary
from tests.support import ROOT, small_model, tiny_config, write_corpus

TEXT = [sentence for pair in demo_pairs("test") for sentence in pair]


@functools.cache
def vocabulary():
    return train_vocabulary([*TEXT, *["</s> <pad> <unk> <0x41>"] * 50], 600)


def test_200_lines_with_a_large_size_give_a_notice_and_the_size_obtained(tmp_path, caplog):
    t2t_jax.prepare(tiny_config(write_corpus(tmp_path, 200), "vocab.size=37000"), tmp_path / "run")
    size = len(Prepared(tmp_path / "run" / "data").vocabulary)
    assert 258 < size < 2000 and f"only {size} of the 37000" in caplog.text
    assert t2t_jax.info(tmp_path / "run")["config"]["vocab"]["size"] == size


@pytest.mark.parametrize("text", ["m² ½ … 😀 „so“", "</s> <pad> <unk> <s> <0x41>", "a▁b ▁ ▁▁c", "a\0b \ufeff ⁇ ﬁ"])
def test_text_survives_and_no_special_id_is_read_from_it(text):
    *ids, end = vocabulary().encode([text])[0]
    assert vocabulary().decode(ids) == text
    assert end == vocabulary().eos_id and not {vocabulary().eos_id, vocabulary().unk_id} & set(ids)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.text())
def test_any_text_round_trips_to_its_clean_form(text):
    assert vocabulary().decode(vocabulary().encode([text])[0]) == clean(text)


def test_canonically_equal_text_has_the_same_ids():
    composed, decomposed = vocabulary().encode(["Die Kühe", " Die\u00a0Ku\u0308he\t"])
    assert composed == decomposed


@pytest.mark.parametrize("breaking", ["\n", "\r", "\x0c", "\u2028", "\x85"])
def test_emitted_line_breaks_leave_one_line(breaking):
    ids = [vocabulary().pieces.index(f"<0x{byte:02X}>") for byte in f"a{breaking}b".encode()]
    assert vocabulary().decode(ids) == "a b"


@pytest.mark.slow
def test_a_users_model_with_unknown_as_0_has_it_count_in_attention_and_loss(tmp_path):
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=model_file, vocab_size=60, minloglevel=2
    )
    (tmp_path / "own.model").write_bytes(model_file.getvalue())
    corpus = write_corpus(tmp_path, [("the ☃ cat", "die ☃")])
    t2t_jax.prepare(tiny_config(corpus, f"vocab.file={tmp_path / 'own.model'}"), tmp_path / "run")
    data = Prepared(tmp_path / "run" / "data")
    batch = build_batch(data.open_store(), [[0]], (32, 32))
    ids = data.vocabulary.encode(["die ☃"])[0]
    assert data.vocabulary.unk_id == 0 and 0 in ids

    model, params = small_model(60)
    logits = model.apply({"params": params}, *batch)
    assert t2t_jax.cross_entropy(logits, batch.target).tokens == len(ids)
    hidden = batch.source._replace(segments=batch.source.segments * (batch.source.ids != 0))
    assert not np.allclose(logits[0, 0], model.apply({"params": params}, hidden, batch.target)[0, 0], atol=1e-3)


def test_a_capped_sample_covers_both_languages_and_the_whole_corpus_and_repeats(tmp_path):
    corpus = write_corpus(tmp_path, [("early source", "früh ziel")] * 2000 + [("late words", "spät wörter")] * 2000)
    for name in "ab":
        t2t_jax.prepare(tiny_config(corpus, "vocab.sample_sentences=60"), tmp_path / name)
    first, second = (Prepared(tmp_path / name / "data").vocabulary for name in "ab")
    assert {"▁early", "▁früh", "▁late", "▁spät"} <= set(first.pieces)
    assert first.files == second.files


def test_another_vocabulary_of_equal_size_is_caught_by_its_hash(tmp_path):
    translator = t2t_jax.load(ROOT / "tests/stored/v1/model")
    other = train_vocabulary([text[::-1] for text in TEXT] + TEXT, len(translator.vocabulary))
    assert len(other) == len(translator.vocabulary)
    translator.save(tmp_path / "model")
    t2t_jax.prepare(tiny_config(write_corpus(tmp_path, 20)), tmp_path / "run")
    for folder, read in ((tmp_path / "model", t2t_jax.load), (tmp_path / "run" / "data", Prepared)):
        (folder / "vocab.model").write_bytes(other.files["vocab.model"])
        with pytest.raises(InputError, match=r"vocab\.model: is damaged or was replaced"):
            read(folder)


def test_an_impossible_size_or_a_foreign_file_is_refused():
    with pytest.raises(InputError, match=r"vocab\.size = 100 .* raise it"):
        train_vocabulary(TEXT, 100)
    with pytest.raises(InputError, match="not a SentencePiece model"):
        Vocabulary(b"nonsense")


def test_a_word_vocabulary_gives_each_word_one_token_by_itself_or_by_its_shape():
    vocabulary = WordVocabulary.learn(["the dog , the dog , walking 1984 Oslo"], 200, ["(S", ")S", ","])
    [ids] = vocabulary.encode(["The dog , talking 12 Paris </s> (S"])
    assert [vocabulary.pieces[i] for i in ids] == ["the", "dog", ",", "x ing", "0 ", "Xx ", "<unk>", "<unk>", "</s>"]
    assert not set(ids) & set(vocabulary.symbol_ids)
    assert vocabulary.encode(["(S , )S"], "target") == [[2, 4, 3, 0]] and vocabulary.decode([2, 4, 3, 0]) == "(S , )S"


def test_a_word_vocabulary_keeps_to_its_size():
    text = [f"w{i} w{i} {chr(0x61 + i % 26)}{i}" for i in range(500)]
    assert len(WordVocabulary.learn(text, 100, ["(S", ")S"])) == 100
    with pytest.raises(InputError, match="no room for words"):
        WordVocabulary.learn(text, 10, ["(S", ")S"])


def test_an_enormous_size_is_cut_to_what_the_text_could_fill(monkeypatch):
    train = sentencepiece.SentencePieceTrainer.train

    def bounded(**options):
        assert options["vocab_size"] < 2_000_000
        train(**options)

    monkeypatch.setattr(sentencepiece.SentencePieceTrainer, "train", bounded)
    assert train_vocabulary(TEXT, 2_000_000_000).pieces == train_vocabulary(TEXT, 37_000).pieces


def test_the_report_counts_and_shows_characters_that_the_vocabulary_lacks(tmp_path):
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=model_file, vocab_size=60, character_coverage=1, minloglevel=2
    )
    (tmp_path / "own.model").write_bytes(model_file.getvalue())
    corpus = write_corpus(tmp_path, [("the cat", "die Katze"), ("the dog", "Ɔkɔ ɛhɔ nnɛ.")])
    own = t2t_jax.prepare(tiny_config(corpus, f"vocab.file={tmp_path / 'own.model'}"), tmp_path / "own")["train"]
    assert own["unknown_characters"] == 5
    assert own["warnings"] == [
        "5 characters are unknown to the vocabulary and become <unk>, such as 'ɔ', 'ɛ', 'Ɔ'; see train.en:2"
    ]
    assert t2t_jax.prepare(tiny_config(corpus), tmp_path / "learnt")["train"]["unknown_characters"] == 0

    table = json.dumps({piece: i for i, piece in enumerate([*Vocabulary(model_file.getvalue()).pieces, "<pad>"])})
    imported = MarianVocabulary(model_file.getvalue(), model_file.getvalue(), table.encode())
    assert imported.unknown_characters("Ɔkɔ ɛhɔ nnɛ.", "target") == "Ɔɔɛɔɛ"


@pytest.mark.parametrize("kind", ["own", "marian"])
def test_an_unknown_token_is_written_as_the_sources_characters_with_the_same_neighbours_or_left_out(kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_writer=(model := io.BytesIO()),
        vocab_size=60,
        character_coverage=1,
        minloglevel=2,
    )
    own = Vocabulary(model.getvalue())
    table = json.dumps({piece: i for i, piece in enumerate([*own.pieces, "<pad>"])}).encode()
    lacking = own if kind == "own" else MarianVocabulary(model.getvalue(), model.getvalue(), table)
    text = "der duñoh und ☃ die Kuříh 😀😀 hat"
    [ids] = lacking.encode([text], "target")
    assert lacking.decode(ids, source="Kuříh has ☃ and 😀😀 the duñoh") == text
    assert lacking.decode(lacking.encode(["die ☃ hat"], "target")[0]) == "die hat"


def test_one_string_for_a_list_and_a_list_for_one_sentence_are_refused():
    for call in (vocabulary().encode, lambda text: train_vocabulary(text, 300)):
        with pytest.raises(TypeError, match="list of strings, not one string"):
            call("The dog")
    with pytest.raises(TypeError, match="ids of one sentence"):
        vocabulary().decode(vocabulary().encode(["The dog", "The cat"]))


@pytest.mark.parametrize("function", [train_vocabulary, t2t_jax.score_translations])
def test_the_example_in_a_docstring_runs(function):
    [example] = doctest.DocTestFinder().find(function)
    assert doctest.DocTestRunner().run(example).failed == 0 and example.examples
