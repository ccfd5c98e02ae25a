import collections
import difflib
import functools
import hashlib
import io
import itertools
import json
import re

import jax
import numpy as np
import pytest
import sentencepiece

import t2t_jax
from t2t_jax import Config, InputError
from t2t_jax.data import packing
from t2t_jax.data.datasets.demo import NOUNS, demo_pairs
from t2t_jax.data.marian_vocab import MarianVocabulary
from t2t_jax.data.t5_vocab import T5Vocabulary
from t2t_jax.data.terms import STAND_INS, annotate
from t2t_jax.data.word_vocab import WordVocabulary
from t2t_jax.tasks import fit_to_task
from tests.support import ROOT, logged, tiny_config, write_corpus

ALL = "case,copies,joins,subwords,terms,typos"
PAIRS = list(dict.fromkeys(demo_pairs("valid") + demo_pairs("test")))
SOURCES, TARGETS = zip(*PAIRS, strict=True)
TERM = re.compile(re.escape(annotate("SOURCE", "TARGET")).replace("SOURCE", "(.+?)").replace("TARGET", "(.+?)"))


@functools.cache
def pieces():
    return t2t_jax.train_vocabulary(SOURCES + TARGETS, 480, symbols=[">>de<<", ">>en<<", "<web>"])


def without_bytes(sentences):
    """A SentencePiece model as imported ones are: unigram, normalising, and with an unknown token."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        vocab_size=150,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def config_of(augment, row=96, rows=1, **train):
    return Config(data={"max_length": row}, train={"augment": augment, "batch_tokens": rows * row, **train})


def epoch_of(stream):
    """The ids of each pair in the rest of an epoch, from batches of one row."""
    epoch, found = stream.position[0], []
    for batch in stream:
        if stream.position[0] != epoch:
            return found
        for segment in range(1, batch.source.segments.max() + 1):
            found.append([side.ids[side.segments == segment].tolist() for side in batch])


def epoch_ids(augment, pairs=PAIRS, vocabulary=None, **settings):
    sides = zip(*pairs, strict=True)
    return epoch_of(t2t_jax.batches(*sides, config=config_of(augment, **settings), vocabulary=vocabulary or pieces()))


def as_text(ids, vocabulary=None):
    return [tuple(map((vocabulary or pieces()).decode, pair)) for pair in ids]


def words(text):
    return collections.Counter(re.findall(r"[^\s.,]+", text))


def sentences(text):
    return re.findall(r"\S[^.]*\.", text)


def digest(stream):
    return hashlib.sha256(np.array(list(itertools.islice(stream, 40))).tobytes()).hexdigest()[:16]


def test_the_batches_that_stored_runs_depend_on_never_change():
    """Raising a share or a rate would make a stored run go on with other data than it began with."""
    vocabulary = t2t_jax.Vocabulary((ROOT / "tests/stored/17695e1/model/vocab.model").read_bytes())
    streams = (
        t2t_jax.batches(SOURCES, TARGETS, config=config_of(augment, rows=8), vocabulary=vocabulary)
        for augment in ("", ALL)
    )
    assert list(map(digest, streams)) == ["d35bba45f89df4b4", "29724be2a03012e2"]


def test_typos_change_a_letter_or_two_of_some_sources_and_no_target():
    source_of = {target: source for source, target in PAIRS}
    changed = [(source, source_of[target]) for source, target in as_text(epoch_ids("typos"))]
    changed = [pair for pair in changed if pair[0] != pair[1]]
    assert 0.1 < len(changed) / len(PAIRS) < 0.3
    assert min(difflib.SequenceMatcher(None, *pair).ratio() for pair in changed) > 0.75


def test_case_gives_capitals_on_both_sides_and_other_spellings_in_the_source_alone():
    forms = {"capitals": (str.upper, str.upper), "title": (str.title, str), "lower": (str.lower, str), "": (str, str)}
    form_of = {(left(s), right(t)): name for name, (left, right) in forms.items() for s, t in PAIRS}
    assert {form_of[pair] for pair in as_text(epoch_ids("case"))} == set(forms)


def test_copies_are_the_same_on_both_sides_and_of_every_kind():
    known, copied = words(" ".join(SOURCES + TARGETS)), []
    for source, target in as_text(epoch_ids("copies", PAIRS * 3)):
        new = [sorted(word for word in words(side).elements() if word not in known) for side in (source, target)]
        assert new[0] == new[1]
        copied += new[0]
    for kind in (r"\d{4}", r"[A-Z][a-z]{4,}", "[\U0001f300-\U0001f64f]", r"%[sd]|\{\w+\}", *STAND_INS):
        assert any(re.fullmatch(kind, word) for word in copied), kind


def test_a_term_holds_its_translation_or_an_invented_word_that_the_target_then_has_in_its_place():
    translations = {english + "s" * many: noun[2 * many] for english, *noun in NOUNS for many in (0, 1)}
    known, ids, right, invented = words(" ".join(TARGETS)), epoch_ids("terms", PAIRS * 3), [], 0
    for (source_ids, _), (source, target) in zip(ids, as_text(ids), strict=True):
        for term, wanted in TERM.findall(source):
            assert wanted in target and pieces().encode([source]) == [source_ids]
            if not words(wanted).keys() <= known.keys():
                invented += 1
            elif term in translations:
                right.append(wanted == translations[term])
    assert len(right) > 15 and np.mean(right) > 0.9 and invented > 15


@pytest.mark.slow
def test_a_word_is_never_cut_at_an_apostrophe_or_a_hyphen():
    pairs = [(source.replace("cat", "cat's"), target.replace("Hund", "Hund-e'")) for source, target in PAIRS]
    for source, target in as_text(epoch_ids("copies", pairs)):
        assert not re.search(r"\d['-]", source + target)


@pytest.mark.slow
def test_between_scripts_names_are_not_copied_and_a_script_without_spaces_gets_none():
    han = collections.defaultdict(lambda: chr(0x4E00 + len(han)))
    pairs = [(source, "".join(han[word] for word in words(source.lower())) + "。") for source in SOURCES]
    vocabulary = t2t_jax.train_vocabulary(list(itertools.chain(*pairs)), 460)
    text = as_text(epoch_ids("copies,terms", pairs * 2, vocabulary), vocabulary)
    numbers = [(re.findall(r"\d", source), re.findall(r"\d", target)) for source, target in text]
    assert all(sorted(ours) == sorted(theirs) for ours, theirs in numbers) and sum(map(any, numbers)) > 30
    terms = [(term, wanted, target) for source, target in text for term, wanted in TERM.findall(source)]
    assert all(wanted in target for _, wanted, target in terms)
    assert sum(han.get(term) == wanted for term, wanted, _ in terms) > 5
    assert not any(re.search("[a-z]{4}| ", target) for _, target in text)


def test_subwords_keep_the_text_and_add_tokens_at_their_rate():
    plain = sum(map(len, itertools.chain(*epoch_ids(""))))
    for rate in (0.1, 0.4):
        ids = epoch_ids("subwords", subword_rate=rate)
        assert sorted(as_text(ids)) == sorted(PAIRS)
        assert 0.5 * rate < sum(map(len, itertools.chain(*ids))) / plain - 1 < rate


def test_joins_keep_each_pair_once_and_join_them_at_their_rate():
    for rate in (0.2, 0.7):
        joined = [list(zip(*map(sentences, pair), strict=True)) for pair in as_text(epoch_ids("joins", join_rate=rate))]
        assert sorted(itertools.chain(*joined)) == sorted(PAIRS)
        assert abs(sum(len(each) for each in joined if len(each) > 1) / len(PAIRS) - rate) < 0.12
    assert max(map(len, joined)) == 4


def test_a_pair_that_would_outgrow_its_row_is_neither_lost_nor_cut():
    row = max(map(len, pieces().encode(SOURCES + TARGETS)))
    ids = epoch_ids(ALL, row=row, subword_rate=0.9, join_rate=0.9)
    assert all(side.index(pieces().eos_id) == len(side) - 1 for pair in ids for side in pair)
    assert [sum(text.count(".") for text in side) for side in zip(*as_text(ids), strict=True)] == [len(PAIRS)] * 2


@pytest.mark.parametrize("pairs", [[("", "")], [("a", "b")], [("...", "!")] * 5, [("the dog", "")] * 9])
def test_a_corpus_with_nothing_to_learn_from_still_gives_its_pairs(pairs):
    assert epoch_ids(ALL, pairs)


@pytest.mark.slow
def test_any_position_resumes_exactly_on_any_number_of_hosts(monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 30)
    options = {"config": config_of(ALL, rows=5), "vocabulary": pieces()}
    stream = t2t_jax.batches(SOURCES[:70], TARGETS[:70], **options)
    whole = [(stream.position, next(stream)) for _ in range(6)]
    assert whole[-1][0][0] > 0
    for position, expected in whole[2::3]:
        parts = [
            next(t2t_jax.batches(SOURCES[:70], TARGETS[:70], position=position, host=host, hosts=2, **options))
            for host in (0, 1)
        ]
        np.testing.assert_array_equal(jax.tree.map(lambda *rows: np.concatenate(rows)[:5], *parts), expected)


def test_sources_stay_fit_to_be_targets_until_the_steps_in_both_directions_are_over(monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 50)
    config = config_of("case,terms,typos", both_directions_steps=30)
    stream = t2t_jax.batches(SOURCES, TARGETS, config=config, vocabulary=pieces())
    rows = [sentences(pieces().decode(batch.source.ids[0])) for batch in itertools.islice(stream, 45)]
    assert [set(row) <= set(SOURCES) for row in rows].index(False) >= 30


@pytest.mark.slow
def test_weighted_corpora_keep_their_shares_and_tags_and_are_never_joined_to_each_other(tmp_path):
    forward, backward = write_corpus(tmp_path, PAIRS[:100]), write_corpus(tmp_path, PAIRS[100:], "other")[::-1]
    corpora = [
        {"files": forward, "langs": "en-de", "weight": 3, "tag": "web"},
        {"files": backward, "langs": "de-en", "weight": 1},
    ]
    config = config_of(ALL).replace({"data.corpora": corpora, "data.holdout": 0, "vocab.size": 480})
    t2t_jax.prepare(config, tmp_path / "run")
    stream, counts = t2t_jax.batches(tmp_path / "run"), collections.Counter()
    for source, target in as_text(epoch_of(stream), stream.vocabulary):
        tags, text = re.fullmatch("(>>de<< <web>|>>en<<) (.*)", source).groups()
        assert "<" not in text + target
        assert ("the" not in words(target.lower())) if "web" in tags else ("die" not in words(target.lower()))
        counts[tags] += target.count(".")
    assert counts == {">>de<< <web>": 300, ">>en<<": 100}


@pytest.mark.slow
def test_the_prefix_of_t5_stays_whole_and_nothing_becomes_its_unknown_token():
    model = without_bytes([*SOURCES, *TARGETS, "translate English to German: [=] 0123456789"])
    vocabulary = T5Vocabulary.of(model, 160, "translate English to German:", {})
    ids = epoch_ids(ALL, vocabulary=vocabulary, row=256)
    prefix = vocabulary.encode([""])[0][:-1]
    assert all(source[: len(prefix)] == prefix for source, _ in ids)
    assert all(source.count("German") == 1 for source, _ in as_text(ids, vocabulary))
    assert not {vocabulary.unk_id, *vocabulary.banned_ids} & set(itertools.chain(*itertools.chain(*ids)))


@pytest.mark.slow
def test_with_a_tokeniser_for_each_side_a_term_is_spelled_by_the_sources():
    models = [
        without_bytes([*side, "[ = ] " + " ".join(set("".join(SOURCES + TARGETS)))]) for side in (SOURCES, TARGETS)
    ]
    found = [sentencepiece.SentencePieceProcessor(model_proto=model) for model in models]
    names = dict.fromkeys(["</s>", "<pad>", *(each.id_to_piece(i) for each in found for i in range(len(each)))])
    vocabulary = MarianVocabulary(*models, json.dumps({name: i for i, name in enumerate(names)}).encode())
    marked = [source for source, _ in epoch_ids("terms", vocabulary=vocabulary, row=256)]
    marked = {text: ids for ids in marked if TERM.search(text := vocabulary.decode(ids))}
    assert len(marked) > 10 and vocabulary.encode(marked) == list(marked.values())


@pytest.mark.slow
def test_training_sees_the_same_batches_also_when_it_resumes(tmp_path):
    config = tiny_config(write_corpus(tmp_path, 100), f"train.augment={ALL}")
    for steps in (4, 10):
        t2t_jax.train(config.replace({"train.steps": steps}), tmp_path / "run")
    tokens = [
        np.count_nonzero(batch.target.segments) for batch in itertools.islice(t2t_jax.batches(tmp_path / "run"), 10)
    ]
    assert list(logged(tmp_path / "run", "target_tokens").values()) == np.cumsum(tokens).tolist()


def test_a_vocabulary_that_can_spell_nothing_to_copy_leaves_the_pairs_as_they_are():
    pairs = [(source.lower(), target.lower()) for source, target in PAIRS[:60]]
    vocabulary = t2t_jax.Vocabulary(without_bytes(itertools.chain(*pairs)))
    assert epoch_ids("copies", pairs, vocabulary) == epoch_ids("", pairs, vocabulary)


def test_what_cannot_be_augmented_is_refused():
    with pytest.raises(InputError, match=r"train\.augment is not for parsing"):
        fit_to_task(Config().replace({"data.task": "parsing", "train.augment": "typos"}))
    with pytest.raises(InputError, match="needs a vocabulary of pieces"):
        epoch_ids("typos", vocabulary=WordVocabulary.learn(SOURCES, 50, []))
    with pytest.raises(InputError, match="cannot spell their marks"):
        epoch_ids("terms", vocabulary=t2t_jax.Vocabulary(without_bytes(SOURCES + TARGETS)))
    with pytest.raises(TypeError, match="needs the vocabulary"):
        t2t_jax.batches([[5, 0]], [[6, 0]], config=config_of("joins"))


def test_the_setting_is_a_set_of_known_names():
    def read(text):
        return t2t_jax.load_config("demo", [f"train.augment={text}"]).train.augment

    assert read("typos, case") == read('["case", "typos", "case"]') == ("case", "typos")
    assert read("none") == read("") == read("[]") == ()
    with pytest.raises(InputError, match=r"train.augment.*'typos'"):
        read("typo")


def test_copies_and_typos_go_to_the_shares_that_are_set_which_cannot_exceed_all_pairs():
    def changed(augment, **rates):
        return sum(pair not in set(PAIRS) for pair in as_text(epoch_ids(augment, **rates))) / len(PAIRS)

    assert changed("copies", copy_rate=0.0) == changed("typos", typo_rate=0.0) == 0
    assert 0.4 < changed("copies", copy_rate=0.6) < 0.7 and 0.4 < changed("typos", typo_rate=0.6) < 0.7
    with pytest.raises(InputError, match=r"add up to 1\.2; lower copy_rate or typo_rate"):
        Config().replace({"train.augment": "copies,typos", "train.copy_rate": 0.6, "train.typo_rate": 0.6})
