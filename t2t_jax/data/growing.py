"""Adds tags and pieces to a trained model's vocabulary. They come after the old ids, which keep their meaning.

A new piece is a character that the vocabulary lacks, or joins old pieces that follow each other in a word. So text is
split as before, except where those very pieces meet. In the model's own languages they seldom do, or its vocabulary
would have joined them.
"""

import io
import itertools
import json
import logging
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import regex
import sentencepiece

from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import from_tag, nearest_tag, parse_language, same_language, split_pair, usual_script
from t2t_jax.config import CorpusConfig, DataConfig
from t2t_jax.data.bart_vocab import BartVocabulary, FairseqVocabulary, added_token
from t2t_jax.data.marian_vocab import MarianVocabulary
from t2t_jax.data.t5_vocab import T5Vocabulary
from t2t_jax.data.tags import Tagging, corpus_tag, find_target_tag, is_tag, target_languages, target_tag
from t2t_jax.data.vocab import SPACE, Side, Vocabulary, load_sentencepiece
from t2t_jax.data.vocab_files import IMPORTED

log = logging.getLogger(__name__)
# Only letters are joined, since all languages share digits and punctuation.
_LETTERS = regex.compile(rf"{SPACE}?[\p{{L}}\p{{M}}]*")
_LONGEST_RUN = 1000  # of pieces, which SentencePiece's trainer takes as a sentence
_FIRST_SYMBOL = 0x10000  # No code point from here on means anything to SentencePiece's trainer.
_JOIN_BONUS = 0.25  # by how many nats a unigram model prefers a join to its two halves


class Text(NamedTuple):
    """One side of a sample of the training pairs."""

    side: Side
    language: str | None
    sentences: Sequence[str]


class _Piece(NamedTuple):
    text: str
    score: float = 0.0
    kind: str = "NORMAL"


class _Model:
    """One of a vocabulary's SentencePiece models, and the words of the text that it is to split."""

    def __init__(self, content: bytes, sentences: Iterable[str]) -> None:
        self.proto, self.processor = _as_proto(content), load_sentencepiece(content)
        self.words = Counter(word for sentence in sentences for word in sentence.split())
        self.lowest_score = min(piece.score for piece in self.proto.pieces)
        trainer = self.proto.trainer_spec
        self.is_bpe = trainer.model_type == trainer.BPE
        if not self.is_bpe and trainer.model_type != trainer.UNIGRAM:
            raise InputError("vocab.grow needs a SentencePiece model of the type bpe or unigram")

    def has(self, piece: str) -> bool:
        return self.processor.piece_to_id(piece) != self.processor.unk_id()

    def split_words(self) -> Iterator[tuple[list[int], int]]:
        """Each word's ids in this model, and its count."""
        return zip(self.processor.encode(list(self.words)), self.words.values(), strict=True)


def add_tags(
    vocabulary: Vocabulary, training: Sequence[CorpusConfig], start: DataConfig, langs: str | None = None
) -> Vocabulary:
    """The vocabulary with every tag that these corpora need. `start` is what its model was trained on.

    `langs` are the run's own, which a model that is told its languages then takes as the usual ones.
    """
    if isinstance(vocabulary, IMPORTED) and (tag := next((corpus.tag for corpus in training if corpus.tag), None)):
        raise InputError(f"an imported model takes only tags for target languages; leave the tag {corpus_tag(tag)} out")
    if isinstance(vocabulary, FairseqVocabulary):
        return _with_codes(vocabulary, [each for each in (langs, *(corpus.langs for corpus in training)) if each])
    needs_target_tag = vocabulary.needs_target_tag or _would_ask_for_wrong_target(vocabulary, training, start)
    tags = Tagging(training, vocabulary.tags, needs_target_tag, can_grow=True).reserved
    if not (new_tags := [tag for tag in tags if tag not in vocabulary.tags]):
        return vocabulary
    log.info("the vocabulary gets the tags %s", " ".join(new_tags))
    if isinstance(vocabulary, BartVocabulary):
        added = [*vocabulary.added_tokens, *(added_token(tag, i) for i, tag in enumerate(new_tags, len(vocabulary)))]
        return BartVocabulary.of([*vocabulary.tokens, *new_tags], vocabulary.merges, added, vocabulary.add_prefix_space)
    if isinstance(vocabulary, MarianVocabulary):
        return _with_table(vocabulary.files, [*vocabulary.pieces, *new_tags])
    if isinstance(vocabulary, T5Vocabulary):
        vocabulary, new_tags = _with_prefixes(vocabulary, new_tags, start)
    pieces = [_Piece(SPACE + tag, kind="USER_DEFINED") for tag in new_tags]
    return _extended(vocabulary, {_model_file(vocabulary, "source"): pieces})


def _with_codes(vocabulary: FairseqVocabulary, pairs: Sequence[str]) -> FairseqVocabulary:
    """With a code for each language of these pairs, of which the first becomes the usual direction."""
    codes, languages = vocabulary.codes, []
    if not pairs and codes.target is None:
        raise InputError("the initial model must be told its languages", "give `data.langs`")
    tokens = dict(codes.tokens)
    for wanted in (language for pair in pairs for language in split_pair(pair)):
        if (language := nearest_tag(wanted, list(tokens))) is None:
            language, code = _new_code(wanted, like=next(iter(tokens.values())))
            log.info("the vocabulary gets the language code %s", code)
            tokens[language] = code
        languages.append(language)
    source, target, *_ = languages or (codes.source, codes.target)
    pieces = list(dict.fromkeys([*vocabulary.pieces, *tokens.values()]))
    model = vocabulary.files[vocabulary.FILES[0]]
    return FairseqVocabulary.of(model, pieces, codes._replace(tokens=tokens, source=source, target=target))


def _new_code(language: str, like: str) -> tuple[str, str]:
    """The language's name, and its code in the style of M2M-100, mBART or NLLB: __bzd__, bzd_XX or bzd_Latn."""
    name = language.replace("-", "_")
    if like.startswith("__"):
        return name, f"__{name}__"
    if "_" in name:
        return name, name
    if like[-1].isupper() or not from_tag(name):
        return name, f"{name}_XX"
    code = f"{name}_{usual_script(parse_language(name)) or 'Zyyy'}"
    return code, code


def _would_ask_for_wrong_target(vocabulary: Vocabulary, training: Sequence[CorpusConfig], start: DataConfig) -> bool:
    """Whether its model is told what to translate into, by a prefix or a tag, and has none for a corpus's target."""
    offered = target_languages(vocabulary.tags)
    if start.languages and (offered or vocabulary.source_prefix):
        offered.append(start.languages[1])
    targets = [split_pair(corpus.langs)[1] for corpus in training if corpus.langs]
    return bool(offered) and not all(_is_among(target, offered) for target in targets)


def _with_prefixes(vocabulary: T5Vocabulary, tags: Sequence[str], start: DataConfig) -> tuple[T5Vocabulary, list[str]]:
    """T5's own target keeps its prefix. Each other tag is its own prefix, and is returned, since it needs a piece."""
    prefixes = {language: target_tag(language) for language in target_languages(tags)}
    if start.languages and not vocabulary.target_prefixes:
        _, own_target = start.languages
        [language] = target_languages([find_target_tag(own_target, tags) or target_tag(own_target)])
        prefixes[language] = vocabulary.source_prefix
    model = vocabulary.files[_model_file(vocabulary, "source")]
    changed = T5Vocabulary.of(model, len(vocabulary), "", vocabulary.target_prefixes | prefixes)
    return changed, [tag for tag in tags if tag in prefixes.values()]


def known_languages(vocabulary: Vocabulary, start: DataConfig) -> list[str]:
    """Those that a model's folder names."""
    return [*(start.languages or ()), *target_languages(vocabulary.tags)]


def _is_among(language: str, languages: Iterable[str]) -> bool:
    return any(same_language(language, each) for each in languages)


def add_pieces(vocabulary: Vocabulary, texts: Sequence[Text], known: Sequence[str], count: int) -> Vocabulary:
    """The vocabulary with `count` more ids: first for the characters that it lacks, and then for the commonest joins.

    Joins are learnt from the languages that are not `known`, or from all the text if there are none.
    """
    size, old_pieces = len(vocabulary) + count, set(vocabulary.pieces)
    new_texts = [text for text in texts if text.language and not _is_among(text.language, known)]
    if isinstance(vocabulary, BartVocabulary):  # which lacks no character
        vocabulary = _with_merges(vocabulary, new_texts or texts, count)
    else:
        vocabulary = _filled(vocabulary, size, texts, lambda model: _lacking(model, old_pieces))
        vocabulary = _filled(vocabulary, size, new_texts or texts, lambda model: _joins(model, count))
    if (short := size - len(vocabulary)) > 0:
        log.warning("the text supports only %d of the %d new pieces that vocab.grow asks for", count - short, count)
    return vocabulary


def _with_merges(vocabulary: BartVocabulary, texts: Sequence[Text], count: int) -> BartVocabulary:
    """Its byte-pair encoding, carried on for `count` more tokens. The new merges come after all of its own."""
    runs = Counter[tuple[int, ...]]()
    for encoded in vocabulary.tokenizer.encode_batch([sentence for text in texts for sentence in text.sentences]):
        for _, word in itertools.groupby(zip(encoded.word_ids, encoded.ids, strict=True), key=lambda each: each[0]):
            runs[tuple(i for _, i in word)] += 1
    of_letters = {run: times for run, times in runs.items() if _LETTERS.fullmatch(vocabulary.decode(run))}
    tokens, merges = dict.fromkeys(vocabulary.tokens), list(vocabulary.merges)
    for ids in _merges(of_letters, 3 * count + 1000):
        parts = [vocabulary.tokens[i] for i in ids]
        halves = [["".join(parts[:cut]), "".join(parts[cut:])] for cut in range(1, len(parts))]
        halves = [pair for pair in halves if pair[0] in tokens and pair[1] in tokens]
        if halves and "".join(parts) not in tokens and len(tokens) < len(vocabulary) + count:
            tokens["".join(parts)] = None
            merges += halves
    return BartVocabulary.of(list(tokens), merges, vocabulary.added_tokens, vocabulary.add_prefix_space)


def _filled(
    vocabulary: Vocabulary, size: int, texts: Sequence[Text], propose: Callable[[_Model], list[_Piece]]
) -> Vocabulary:
    """Takes the pieces that are proposed for each of its models in turn, until it has `size` ids."""
    sentences: dict[str, list[str]] = {}
    for text in texts:
        sentences.setdefault(_model_file(vocabulary, text.side), []).extend(text.sentences)
    proposed = {file: propose(_Model(vocabulary.files[file], own)) for file, own in sentences.items()}
    in_turn = sorted((rank, file, piece) for file, pieces in proposed.items() for rank, piece in enumerate(pieces))
    taken: dict[str, list[_Piece]] = {file: [] for file in proposed}
    with_ids = set(vocabulary.pieces)  # A piece of Marian's other side has one already.
    for _, file, piece in in_turn:
        if len(with_ids) < size:
            with_ids.add(piece.text)
            taken[file].append(piece)
    return _extended(vocabulary, taken)


def _lacking(model: _Model, with_ids: set[str]) -> list[_Piece]:
    """The characters that become bytes or <unk>, and the pieces that Marian's table leaves out; commonest first."""
    counts = Counter[str]()
    for (ids, count), text in zip(model.split_words(), model.processor.normalize(list(model.words)), strict=True):
        characters = [each for each in text if not model.has(each) and unicodedata.category(each) != "Cc"]
        for piece in (*characters, *(piece for piece in model.processor.id_to_piece(ids) if piece not in with_ids)):
            counts[piece] += count
    return [_Piece(piece, model.lowest_score) for piece, _ in counts.most_common()]


def _joins(model: _Model, count: int) -> list[_Piece]:
    """Byte-pair encoding, carried on from the model's own pieces."""
    pieces, runs = model.proto.pieces, Counter[tuple[int, ...]]()
    is_joinable = [piece.type == piece.NORMAL and bool(_LETTERS.fullmatch(piece.piece)) for piece in pieces]
    for ids, times in model.split_words():
        for of_letters, run in itertools.groupby(ids, is_joinable.__getitem__):
            if of_letters:
                runs[tuple(run)] += times
    merges, joins = _merges(runs, 3 * count + 1000), []  # some are of no use, or have an id already
    for rank, ids in enumerate(merges):
        text = "".join(pieces[i].piece for i in ids)
        if model.is_bpe:  # Its scores are the order of merging.
            joins.append(_Piece(text, model.lowest_score - 1 - rank))
        # A unigram model's are log-probabilities. It may leave pieces apart that often meet, as T5's does "▁" and "a".
        elif (log_prob := sum(pieces[i].score for i in ids)) < -math.log(len(pieces)):
            lateness = rank / len(merges) / 2  # Of two joins that overlap, the commoner wins.
            joins.append(_Piece(text, log_prob + _JOIN_BONUS * (len(ids) - 1 - lateness)))
    return joins


def _merges(runs: Mapping[tuple[int, ...], int], most: int) -> list[list[int]]:
    """The ids that each merge joins, in order. SentencePiece learns them, with a character standing for each id."""
    runs = {run: times for run, times in runs.items() if 1 < len(run) <= _LONGEST_RUN}
    if not runs:
        return []
    lines = ("".join(chr(_FIRST_SYMBOL + i) for i in run) + f"\t{times}" for run, times in runs.items())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        input_format="tsv",
        model_writer=(learnt := io.BytesIO()),
        model_type="bpe",
        vocab_size=3 + len({i for run in runs for i in run}) + min(most, sum(map(len, runs))),
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        split_by_unicode_script=False,
        minloglevel=2,
    )
    symbols = (each.piece for each in _as_proto(learnt.getvalue()).pieces if each.type == each.NORMAL)
    return [[ord(symbol) - _FIRST_SYMBOL for symbol in merge] for merge in symbols if len(merge) > 1]


def _as_proto(model: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]  # It needs protobuf.

    return ModelProto.FromString(model)


def _model_file(vocabulary: Vocabulary, side: Side) -> str:
    return f"{side}.spm" if isinstance(vocabulary, MarianVocabulary) else vocabulary.FILES[0]


def _extended(vocabulary: Vocabulary, additions: Mapping[str, Sequence[_Piece]]) -> Vocabulary:
    """The vocabulary with these pieces at the end of each of its models, less those that the model has."""
    files = dict(vocabulary.files)
    for file, pieces in additions.items():
        proto = _as_proto(files[file])
        if isinstance(vocabulary, T5Vocabulary):  # Its spare rows get pieces too, since a piece's place is its id.
            for spare in vocabulary.pieces[len(proto.pieces) :]:
                proto.pieces.add(piece=spare, type="CONTROL")
        present = {each.piece for each in proto.pieces}
        for piece in pieces:
            if piece.text not in present:
                present.add(piece.text)
                proto.pieces.add(piece=piece.text, score=piece.score, type=piece.kind)
        files[file] = proto.SerializeToString()
    table = list(dict.fromkeys([*vocabulary.pieces, *(each.text for own in additions.values() for each in own)]))
    if isinstance(vocabulary, MarianVocabulary):
        return _with_table(files, table)
    model = files[vocabulary.FILES[0]]
    if isinstance(vocabulary, FairseqVocabulary):
        return FairseqVocabulary.of(model, table, vocabulary.codes)
    if isinstance(vocabulary, T5Vocabulary):
        size = len(load_sentencepiece(model))
        return T5Vocabulary.of(model, size, vocabulary.source_prefix, vocabulary.target_prefixes)
    return Vocabulary(model)


def _with_table(files: Mapping[str, bytes], pieces: Iterable[str]) -> MarianVocabulary:
    source, target, _ = (files[name] for name in MarianVocabulary.FILES)
    return MarianVocabulary(source, target, json.dumps({x: i for i, x in enumerate(dict.fromkeys(pieces))}).encode())


def replaced_ids(old: Vocabulary, grown: Vocabulary) -> list[list[int]]:
    """For each new id, the old ones whose place it takes."""
    if isinstance(old, BartVocabulary) and isinstance(grown, BartVocabulary):
        split = old.tokenizer.model.tokenize  # A tag starts from <s>, which comes just before it.
        return [
            old.encode([""])[0][:1] if x in grown.tags else [t.id for t in split(x)] for x in grown.tokens[len(old) :]
        ]
    ids = {piece: i for i, piece in enumerate(old.pieces)}
    sides: tuple[Side, ...] = ("source", "target")
    splitters = {side: _piece_splitter(old.files[_model_file(old, side)]) for side in sides}
    grown_source = load_sentencepiece(grown.files[_model_file(grown, "source")])

    def in_place_of_piece(piece: str) -> list[int]:
        is_of_source = grown_source.piece_to_id(piece) != grown_source.unk_id()
        splitter = splitters["source" if is_of_source else "target"]
        # Bytes and <unk> say little about a letter, so the letters without their accents count too.
        plain = regex.sub(r"\p{M}", "", unicodedata.normalize("NFD", piece))
        parts = splitter.encode(piece)
        if any(splitter.is_byte(part) or splitter.is_unknown(part) for part in parts) and plain != piece:
            parts += splitter.encode(plain)
        return [ids.get(part, old.unk_id) for part in splitter.id_to_piece(parts)]

    # The tags or the prefix that name a target. Without any, a bare space disturbs a model least.
    asking = old.encode([*map(target_tag, target_languages(old.tags))] or [""])
    in_place_of_tag = [i for *prefix, _ in asking for i in prefix] or [ids.get(SPACE, old.unk_id)]
    new_pieces = grown.pieces[len(old) :]
    if isinstance(old, FairseqVocabulary) and isinstance(grown, FairseqVocabulary):
        codes = list(map(old.code_id, old.codes.tokens))
        return [codes if x in grown.codes.tokens.values() else in_place_of_piece(x) for x in new_pieces]
    return [in_place_of_tag if is_tag(x.removeprefix(SPACE)) else in_place_of_piece(x) for x in new_pieces]


def _piece_splitter(content: bytes) -> sentencepiece.SentencePieceProcessor:
    """The model, made to take its text as it is, without a space before it."""
    proto = _as_proto(content)
    proto.ClearField("normalizer_spec")
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    return load_sentencepiece(proto.SerializeToString())
