"""A trained model, from text to text."""

import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict, Unpack

import jax
import numpy as np

from t2t_jax import convert, files, parallel
from t2t_jax.config import Config
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.errors import InputError
from t2t_jax.inference import batching
from t2t_jax.inference.documents import Split, check_split, default_split, translate_document
from t2t_jax.inference.pieces import Segment, as_segments, checked_lines, cut_segments, with_target_tags
from t2t_jax.inference.programs import Models, Sampling, Search
from t2t_jax.inference.results import Result, join_results, read_result, warn_of_cut_off_lines
from t2t_jax.inference.results import Translation as Translation
from t2t_jax.model.transformer import Params
from t2t_jax.model.variant import ModelMaker, build_model, describe_variant
from t2t_jax.parsing.task import parse
from t2t_jax.parsing.trees import Tree
from t2t_jax.storage.model_folder import Trained, check_params, save_model
from t2t_jax.tasks import task_for

log = logging.getLogger(__name__)
MAX_SCORED_TOKENS = 4096


class SearchOptions(TypedDict, total=False):
    """The keyword arguments of `Translator.search`."""

    beam_size: int | None
    alpha: float | None
    length_penalty: str | None
    nbest: int
    sampling: Sampling | None
    prefixes: Sequence[str] | None
    first_line: int
    to: str | None
    split: Split | None
    max_extra_length: int | None


class Translator:
    """A trained model at work on this host's devices. `load`, `average` and `import_marian` each return one.

    Args:
        config: The settings that the model was trained with.
        vocabulary: Its vocabulary.
        params: Its weights, which must suit the other two.
        model: For a custom model, as in `train`.

    Attributes:
        model: The `Transformer` that `params` belong to.
    """

    def __init__(self, config: Config, vocabulary: Vocabulary, params: Params, model: ModelMaker | None = None) -> None:
        self.model = build_model(config.model, len(vocabulary), model)
        variant = describe_variant(self.model)
        if config.model.custom not in (None, variant):
            log.warning("the weights are those of a model with %s, but this one has %s", config.model.custom, variant)
        self.config = config.replace({"model.custom": variant}) if variant else config
        self.vocabulary = vocabulary
        check_params(params, self.model, "params")
        self._mesh = parallel.make_mesh(jax.local_devices())
        self.params = jax.device_put(params, parallel.replicated(self._mesh))

    def save(self, folder: files.PathLike) -> None:
        """Writes a model folder at `folder`, which must be new or empty."""
        check_params(self.params, build_model(self.config.model, len(self.vocabulary), self.model), "params")
        save_model(files.empty_folder(folder), self.config, self.vocabulary, self.params)

    def export(self, folder: files.PathLike, format: str, *, quantization: str = "float32") -> None:
        """Writes the model for another library, or refuses if that library cannot express it.

        Args:
            folder: A new or empty folder.
            format: "transformers" or "ctranslate2".
            quantization: For CTranslate2, it may also be "float16" or "int8".
        """
        convert.export(Trained(self.config, self.vocabulary, jax.device_get(self.params)), folder, format, quantization)

    def translate(self, sentences: Iterable[str], **options: Unpack[SearchOptions]) -> list[str]:
        """Translates the lines of a document.

        Args:
            sentences: The source text, a line each. A line may hold any number of sentences.
            **options: Those of `search`. Here `split` is "sentences" by default, unless `nbest` is above 1.

        Returns:
            The best translation of each line.
        """
        options["split"] = options.get("split") or default_split(self.config, options.get("nbest", 1))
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
        to: str | None = None,
        split: Split | None = None,
        max_extra_length: int | None = None,
    ) -> list[list[Translation]]:
        """Finds translations, with their scores.

        Args:
            sentences: The source text, a line each. A line that is too long for the model is taken in pieces.
            beam_size: In place of the model's `decode.beam_size`.
            alpha: In place of its `decode.alpha`.
            length_penalty: In place of its `decode.length_penalty`.
            nbest: How many hypotheses to return for each sentence.
            sampling: Draws `nbest` samples in place of beam search.
            prefixes: For each sentence, whole words that its translation must start with.
            first_line: The first sentence's number, for messages and for seeding each line's draws.
            to: The target language of a multilingual model, for each line that starts with no tag such as >>de<<.
            split: With "long", the default, the model sees each line whole unless it is too long. With "sentences"
                it sees one sentence at a time, and indents, bullets, links and placeholders are copied.
            max_extra_length: In place of the model's `decode.max_extra_length`: by how many tokens the output may
                be longer than its source. Output that is cut off there gets a warning.

        Returns:
            For each sentence, up to `nbest` hypotheses, best first. A blank sentence has a single, empty one.
        """
        lines = checked_lines("sentences", sentences, first_line)
        lines = with_target_tags(lines, to, self.vocabulary, self.config.data)
        split = split or "long"
        check_split(split, self.config)
        search = self._plan(
            nbest,
            sampling,
            beam_size=beam_size,
            alpha=alpha,
            length_penalty=length_penalty,
            max_extra_length=max_extra_length,
        )
        segments = as_segments(lines, prefixes, first_line)
        search_segments = functools.partial(self._search_segments, search)
        if split == "sentences":
            language = self.config.data.languages[0] if self.config.data.languages else None
            results = translate_document(segments, search_segments, self.vocabulary, language)
        else:
            results = search_segments(segments)
        warn_of_cut_off_lines(results, first_line, search.decode.max_extra_length)
        return [result.nbest for result in results]

    def parse(self, sentences: Iterable[str], **options: Unpack[SearchOptions]) -> list[Tree]:
        """Returns a well-formed tree over exactly the words of each tokenised sentence. The options are `search`'s."""
        return parse(self, checked_lines("sentences", sentences, options.get("first_line", 1)), **options)

    def score(self, sources: Iterable[str], targets: Iterable[str], *, to: str | None = None) -> list[float]:
        """Returns the natural log of each target's probability given its source, its end token included.

        `to` is as in `search`.
        """
        lines = with_target_tags(checked_lines("sources", sources), to, self.vocabulary, self.config.data)
        source_ids = self.vocabulary.encode(lines, "source")
        return self.score_ids(source_ids, self.vocabulary.encode(checked_lines("targets", targets), "target"))

    def score_ids(self, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> list[float]:
        """`score` for a list of ids for each sentence. No end token is added."""
        if len(sources) != len(targets):
            raise InputError(f"there are {len(sources)} sources, but {len(targets)} targets")
        for name, sentences in (("source", sources), ("target", targets)):
            for number, ids in enumerate(sentences, 1):
                self._check_ids(ids, f"{name} {number}")
        models, params = self._models_and_params()
        return batching.score_ids(models, params, self._mesh, sources, targets, self.vocabulary.absent_ids)

    def _models_and_params(self) -> tuple[Models, Params]:
        """What searches and scores. An ensemble gives a tuple of each."""
        return self.model, self.params

    def _check_ids(self, sentence: Sequence[int], name: str) -> None:
        ids = np.asarray(sentence)
        if ids.ndim != 1 or (ids.size and not np.issubdtype(ids.dtype, np.integer)):
            raise TypeError(f"{name} must be a list of integer ids")
        if len(ids) > MAX_SCORED_TOKENS:
            raise InputError(f"{name} has {len(ids):,} tokens; the limit for scoring is {MAX_SCORED_TOKENS:,}")
        if len(wrong := ids[(ids < 0) | (ids >= len(self.vocabulary))]):
            raise InputError(f"{name} has the id {wrong[0]}, but the vocabulary's are 0 to {len(self.vocabulary) - 1}")

    def _plan(self, nbest: int, sampling: Sampling | None, **settings: Any) -> Search:
        changes = {f"decode.{key}": value for key, value in settings.items() if value is not None}
        beam_is_too_narrow = nbest > self.config.decode.beam_size and settings["beam_size"] is None
        if sampling or beam_is_too_narrow:
            changes["decode.beam_size"] = nbest
        decode = self.config.replace(changes).decode
        if not 1 <= nbest <= decode.beam_size:
            raise InputError(f"nbest must be from 1 to the beam size, {decode.beam_size}, not {nbest}")
        models, _ = self._models_and_params()
        return Search(
            model=models,
            decode=decode,
            eos_id=self.vocabulary.eos_id,
            banned_ids=self.vocabulary.banned_ids,
            absent_ids=self.vocabulary.absent_ids,
            nbest=int(nbest),
            sampling=sampling,
            constraint=task_for(self.config).constraint(self.vocabulary),
        )

    def _search_segments(self, search: Search, segments: Sequence[Segment]) -> list[Result]:
        pieces = cut_segments(segments, self.vocabulary, self.config.data)
        prefixes = {index: segment.prefix for index, segment in enumerate(segments) if segment.prefix is not None}
        encoded_prefixes = self.vocabulary.encode(prefixes.values(), "target")
        unused_prefixes = {index: ids[:-1] for index, ids in zip(prefixes, encoded_prefixes, strict=True)}
        requests = [
            batching.Request(
                ids=piece.ids,
                line_number=segments[piece.segment].line_number,
                word_count=len(piece.text.split()),
                prefix=unused_prefixes.pop(piece.segment, None),  # A segment's prefix goes to its first piece.
            )
            for piece in pieces
        ]
        _, params = self._models_and_params()
        by_segment: list[list[Result]] = [[] for _ in segments]
        for piece, found in zip(pieces, batching.search_ids(search, params, self._mesh, requests), strict=True):
            by_segment[piece.segment].append(read_result(found, self.vocabulary, segments[piece.segment].line_number))
        return [join_results(results) for results in by_segment]
