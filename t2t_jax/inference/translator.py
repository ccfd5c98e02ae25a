"""A trained model, from text to text."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import numpy as np

from t2t_jax import files, parallel
from t2t_jax.config import Config
from t2t_jax.convert import ctranslate2, marian
from t2t_jax.data.vocab import SPACE, Vocabulary, WordVocabulary
from t2t_jax.decoding import brackets
from t2t_jax.errors import InputError
from t2t_jax.inference.batching import Sampling, Search, score_ids, search_ids
from t2t_jax.model.transformer import Params, Transformer
from t2t_jax.storage.loading import load_average, load_model
from t2t_jax.storage.model_folder import Trained, save_model
from t2t_jax.storage.work_folder import WorkFolder
from t2t_jax.text.clean import clean
from t2t_jax.text.lines import MAX_LINE_BYTES
from t2t_jax.text.split import split_line
from t2t_jax.text.trees import Tree, delinearize, escape

log = logging.getLogger(__name__)
MAX_SCORED_TOKENS = 4096


class Translation(NamedTuple):
    """One hypothesis. For a line translated in pieces, these are the pieces' joined or summed."""

    text: str
    score: float  # what the search ranks by: log_prob over the length penalty
    log_prob: float
    ids: list[int]


class SearchOptions(TypedDict, total=False):
    """The keyword arguments of `Translator.search`."""

    beam_size: int | None
    alpha: float | None
    length_penalty: str | None
    nbest: int
    sampling: Sampling | None
    prefixes: Sequence[str] | None
    first_line: int


class Translator:
    """A config, a vocabulary and parameters, at work on this host's devices."""

    def __init__(self, config: Config, vocabulary: Vocabulary, params: Params) -> None:
        self.config, self.vocabulary = config, vocabulary
        self.model = Transformer(config.model, len(vocabulary))
        self._mesh = parallel.make_mesh(jax.local_devices())
        self.params = jax.device_put(params, parallel.replicated(self._mesh))

    def save(self, folder: files.PathLike) -> None:
        """Writes a model folder."""
        save_model(files.empty_folder(folder), self.config, self.vocabulary, self.params)

    def export(self, folder: files.PathLike, format: str, *, quantization: str = "float32") -> None:
        """Writes a folder for "transformers" or for "ctranslate2", which can take "float16" or "int8"."""
        if isinstance(self.vocabulary, WordVocabulary):
            raise InputError(f"{format} cannot express vocab.unit = 'word'")
        trained = Trained(self.config, self.vocabulary, jax.device_get(self.params))
        if format == "ctranslate2":
            ctranslate2.export(trained, files.empty_folder(folder), quantization)
        elif (format, quantization) == ("transformers", "float32"):
            marian.export(trained, files.empty_folder(folder))
        else:
            raise InputError(f"cannot export to {format} in {quantization}; only ctranslate2 is quantised")

    def translate(self, sentences: Iterable[str], **options: Unpack[SearchOptions]) -> list[str]:
        """One line for each sentence. The options are those of `search`."""
        return [best.text for best, *_ in self.search(sentences, **options)]

    def search(
        self,
        sentences: Iterable[str],
        *,
        beam_size: int | None = None,
        alpha: float | None = None,
        length_penalty: str | None = None,
        nbest: int = 1,
        sampling: Sampling | None = None,
        prefixes: Sequence[str] | None = None,
        first_line: int = 1,
    ) -> list[list[Translation]]:
        """Up to `nbest` hypotheses for each sentence; a blank one has a single, empty one.

        Args:
            beam_size, alpha, length_penalty: In place of the model's `decode` settings.
            sampling: Draws `nbest` samples in place of beam search.
            prefixes: For each sentence, whole words that its translation must start with.
            first_line: The first sentence's number, for messages and for seeding each line's draws.
        """
        lines = _checked("sentences", sentences, first_line)
        if prefixes is not None and len(_checked("prefixes", prefixes, first_line)) != len(lines):
            raise InputError(f"there are {len(lines)} sentences, but {len(prefixes)} prefixes")
        search = self._plan(nbest, sampling, beam_size=beam_size, alpha=alpha, length_penalty=length_penalty)
        owners, pieces, sources = self._cut(lines, first_line)
        numbers = [len(piece.split()) for piece in pieces] if search.tree_kinds else [first_line + i for i in owners]
        forced = None
        if prefixes is not None and owners:
            starts = dict(enumerate(self.vocabulary.encode(prefixes, "target")))
            forced = [starts.pop(line, [])[:-1] for line in owners]  # for a line's first piece alone

        parts: list[list[list[Translation]]] = [[] for _ in lines]
        for line, found in zip(
            owners, search_ids(search, self.params, self._mesh, sources, numbers, forced), strict=True
        ):
            kept = [(ids[:n].tolist(), p, score) for ids, n, p, score in zip(*found, strict=True) if score > -np.inf]
            if not kept:
                raise InputError(f"line {first_line + line}: the model gives no finite score; its weights are broken")
            parts[line].append([Translation(self.vocabulary.decode(i), float(s), float(p), i) for i, p, s in kept])
        return [[_join(rank) for rank in zip(*line, strict=False)] or [_join([])] for line in parts]

    def parse(self, sentences: Iterable[str], **options: Unpack[SearchOptions]) -> list[Tree]:
        """A well-formed tree over exactly the words of each tokenised sentence."""
        if self.config.data.task != "parsing":
            raise InputError("this model was trained to translate, not to parse")
        words = [line.split() for line in _checked("sentences", sentences, options.get("first_line", 1))]
        outputs = self.translate([" ".join(map(escape, line)) for line in words], **options)
        return [delinearize(symbols, line) for symbols, line in zip(outputs, words, strict=True)]

    def score(self, sources: Iterable[str], targets: Iterable[str]) -> list[float]:
        """The natural log of each target's probability, its end token included."""
        source_ids = self.vocabulary.encode(_checked("sources", sources), "source")
        return self.score_ids(source_ids, self.vocabulary.encode(_checked("targets", targets), "target"))

    def score_ids(self, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> list[float]:
        """`score` for token ids, to which nothing is added."""
        if len(sources) != len(targets):
            raise InputError(f"there are {len(sources)} sources, but {len(targets)} targets")
        if (longest := max(map(len, [*sources, *targets]), default=0)) > MAX_SCORED_TOKENS:
            raise InputError(f"a sentence has {longest:,} tokens; the limit for scoring is {MAX_SCORED_TOKENS:,}")
        return score_ids(self.model, self.params, self._mesh, sources, targets)

    def _plan(self, nbest: int, sampling: Sampling | None, **settings: Any) -> Search:
        changes = {f"decode.{key}": value for key, value in settings.items() if value is not None}
        if sampling or (nbest > self.config.decode.beam_size and settings["beam_size"] is None):
            changes["decode.beam_size"] = nbest
        decode = self.config.replace(changes).decode
        if not 1 <= nbest <= decode.beam_size:
            raise InputError(f"nbest must be from 1 to the beam size, {decode.beam_size}, not {nbest}")
        search = Search(self.model, decode, self.vocabulary.eos_id, self.vocabulary.banned_ids, nbest, sampling)
        if self.config.data.task == "parsing":
            kinds = [brackets.OTHER] * len(self.vocabulary)
            for i in self.vocabulary.symbol_ids:
                first = self.vocabulary.pieces[i].removeprefix(SPACE)[0]
                kinds[i] = {"(": brackets.OPEN, ")": brackets.CLOSE}.get(first, brackets.WORD)
            kinds[self.vocabulary.eos_id], kinds[self.vocabulary.unk_id] = brackets.END, brackets.SINK
            search = dataclasses.replace(search, tree_kinds=tuple(kinds) if brackets.WORD in kinds else None)
        return search

    def _cut(self, lines: list[str], first_line: int) -> tuple[list[int], list[str], list[list[int]]]:
        """The pieces to translate: the line that each is from, its text and its ids."""
        limit, encode = self.config.data.max_length, self.vocabulary.encode
        owners, pieces, sources = [], [], []
        for index, (line, ids) in enumerate(zip(map(clean, lines), encode(lines), strict=True)):
            texts, encoded = ([line], [ids]) if line else ([], [])
            if len(ids) > limit:
                tag, text = self.vocabulary.split_tag(line)
                language = self.config.data.languages[0] if self.config.data.languages else None
                parts = split_line(text, lambda p: len(encode([p])[0]) < limit, language)
                texts = [f"{tag} {part}" for part in parts]
                encoded = encode(texts)
                log.warning(
                    f"line {first_line + index} has {len(ids):,} tokens, more than the model's {limit}; "
                    f"it is taken in {len(texts):,} pieces"
                )
            owners += [index] * len(texts)
            pieces += texts
            sources += encoded
        return owners, pieces, sources


def _checked(name: str, sentences: Iterable[str], first_line: int = 1) -> list[str]:
    if isinstance(sentences, str | bytes):
        raise TypeError(f"{name} must be a list of strings, not one string")
    lines = list(sentences)
    for number, line in enumerate(lines, first_line):
        if not isinstance(line, str):
            raise TypeError(f"{name} must be strings, but number {number} is {type(line).__name__}")
        try:
            size = len(line.encode())
        except UnicodeEncodeError as error:
            raise InputError(f"line {number} is not valid Unicode ({error.reason})") from error
        if size > MAX_LINE_BYTES:
            raise InputError(f"line {number} is longer than the limit of {MAX_LINE_BYTES:,} bytes")
    return lines


def _join(pieces: Sequence[Translation]) -> Translation:
    return Translation(
        " ".join(piece.text for piece in pieces if piece.text),
        sum((piece.score for piece in pieces), 0.0),
        sum((piece.log_prob for piece in pieces), 0.0),
        [token for piece in pieces for token in piece.ids],
    )


def load(folder: files.PathLike) -> Translator:
    """Opens a model folder, or a work folder: its finished model, or else its latest checkpoint."""
    return Translator(*load_model(files.path(folder)))


def average(workdir: files.PathLike, last: int = 5) -> Translator:
    """The mean of a work folder's last checkpoints."""
    return Translator(*load_average(WorkFolder(workdir), last))


def import_marian(source: files.PathLike) -> Translator:
    """Reads a Marian model in transformers' format, from a folder or by its Hugging Face name."""
    return Translator(*marian.read(source))
