"""A trained model, from text to text. `search_lines`, below the class, is the path of a translation."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jax.sharding import Mesh

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.decode.network import Member, Network
from t2t_jax.decode.precision import Precision, check_precision, number_types
from t2t_jax.decode.programs import Search
from t2t_jax.decode.scoring import log_probabilities
from t2t_jax.decode.weights import DeviceWeights
from t2t_jax.devices import parallel
from t2t_jax.model.custom import ModelMaker, build_model, check_parts, describe_variant
from t2t_jax.model.transformer import Params
from t2t_jax.store.model_folder import Trained, check_params, save_model
from t2t_jax.store.outputs import new_folder
from t2t_jax.tasks import task_for
from t2t_jax.tasks.parsing.task import ParsingTask
from t2t_jax.tasks.parsing.trees import Tree
from t2t_jax.translate.chunks import Model, translate_segments
from t2t_jax.translate.lines import translate_lines
from t2t_jax.translate.messages import may_be_message, translate_messages
from t2t_jax.translate.plan import SearchOptions, SearchPlan, position_limit
from t2t_jax.translate.segments import (
    DetailedTranslation,
    Result,
    Segment,
    Shortfall,
    Translation,
    as_segments,
    checked_lines,
)

log = logging.getLogger(__name__)
MAX_SCORED_TOKENS = 4096
MAX_LINES_NAMED = 20  # in one warning


class Translator:
    """A trained model that runs on this host's devices. `load`, `average` and `import_model` each return one.

    Args:
        config: The settings that the model was trained with.
        vocabulary: Its vocabulary.
        params: Its weights, whose shapes must match `config` and `vocabulary`.
        model: For a custom model, as in `train`.
        precision: As in `load`.

    Attributes:
        model: The `Transformer` that `params` belong to.
        params: The weights, as a nested dict of JAX arrays that are tied to no device and no mesh.
    """

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        params: Params,
        model: ModelMaker | None = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        check_precision(precision)
        self.precision = precision
        self.model = build_model(config.model, len(vocabulary), model)
        if config.model.custom:
            check_parts(config.model, self.model, "params")
        variant = describe_variant(self.model)
        self.config = config.replace({"model.custom": variant}) if variant else config
        self.vocabulary = vocabulary
        check_params(params, self.model, "params")
        self.params = params

    @property
    def params(self) -> Params:
        return self._weights.plain()

    @params.setter
    def params(self, params: Params) -> None:
        self._weights = DeviceWeights(params)

    def save(self, folder: files.PathLike) -> None:
        """Writes a model folder at `folder`, which must be new or empty."""
        check_params(self._weights.held, build_model(self.config.model, len(self.vocabulary), self.model), "params")
        save_model(new_folder(folder), self.config, self.vocabulary, self._weights.held)

    def export(self, folder: files.PathLike, format: str, *, quantization: str = "float32") -> None:
        """Writes the model for another library, or refuses if that library cannot express it.

        Args:
            folder: A new or empty folder.
            format: "transformers" or "ctranslate2".
            quantization: For CTranslate2, it may also be "float16" or "int8".
        """
        from t2t_jax import convert  # which a model that only translates never loads

        trained = Trained(self.config, self.vocabulary, jax.device_get(self._weights.held))
        convert.export(trained, new_folder(folder), format, quantization)

    def translate(self, sentences: Iterable[str], **options: Unpack[SearchOptions]) -> list[str]:
        """Translates the lines of a document.

        Args:
            sentences: A list of source lines. A line may hold any number of sentences.
            **options: Those of `search`. Here `split` is "sentences" by default, unless `nbest` is above 1.

        Returns:
            The best translation of each line.
        """
        plan = SearchPlan.resolve(options, self.config, self.vocabulary, splits_by_default=True)
        return [best.text for best, *_ in search_lines(self, plan, sentences)]

    def search(self, sentences: Iterable[str], **options: Unpack[SearchOptions]) -> list[list[Any]]:
        """Finds translations, with their scores. An option overrides the model's `decode` setting of the same name.

        Args:
            sentences: A list of source lines. A line that is too long for the model is translated in chunks.
            search: "exact" is the paper's beam search, and "fast" prunes unlikely hypotheses.
            beam_size: The beam size. With 1, the search is greedy.
            alpha: The exponent of the length penalty. Higher values give longer output.
            length_penalty: The form of the length penalty, "paper" or "power".
            min_length_ratio: The output's minimum length, as a multiple of the source's length. Like the penalty, it
                does not apply to greedy search.
            max_extra_length: The output may have this many tokens more than its source. Output that is cut off there
                gets a warning. Giving it turns `decode.more_room` off.
            min_length: The output's minimum length in tokens. As in transformers, the start token counts.
            max_length: The output's maximum length in tokens, including the start token. If it is set,
                `max_extra_length` is ignored.
            no_repeat_ngram: Forbids repeating any sequence of this many tokens.
            truncate: For the task "text", truncates a line that is too long. By default, such a line is an error.
            nbest: How many hypotheses to return for each sentence, by default 1. The beam size is raised to this number
                if necessary.
            mbr: The number of candidates for minimum Bayes risk decoding. Each candidate's score is its chrF against
                the others. The beam size is raised to this number if necessary.
            sampling: A `Sampling`, to draw hypotheses at random. It cannot be combined with beam search's options.
            split: With "long", the default, the model sees each line as it is written, unless it is too long. With
                "sentences" it sees one sentence at a time, and links, placeholders, markup and numbers are kept.
            to: The target language of a multilingual model, for each line that starts with no tag such as >>de<<.
            glossary: Terms and their required translations, as a mapping or as a corpus of one or two files.
            details: If true, adds each token's log-probability and a word alignment, at the cost of one more pass.
            prefixes: For each sentence, text that its translation must start with. End it with a space, or the model
                may add letters to its last word.
            first_line: The number of the first line, by default 1. Warnings and sampling use the line numbers.

        Returns:
            For each sentence, up to `nbest` hypotheses, best first; samples are in no order. A blank sentence has a
            single, empty one. Each is a `Translation`, or with `details` a `DetailedTranslation`.
        """
        return search_lines(self, SearchPlan.resolve(options, self.config, self.vocabulary), sentences)

    def parse(self, sentences: Iterable[str], **options: Unpack[SearchOptions]) -> list[Tree]:
        """Returns a well-formed tree over exactly the words of each tokenised sentence. The options are `search`'s."""
        task = task_for(self.config)
        if not isinstance(task, ParsingTask):
            raise InputError("this model was trained to translate, not to parse")
        lines = checked_lines("sentences", sentences, options.get("first_line", 1))
        outputs = self.translate(map(task.model_input, lines), **options)
        return list(map(task.read_tree, outputs, lines))

    def score(self, sources: Iterable[str], targets: Iterable[str], *, to: str | None = None) -> list[float]:
        """Returns the natural log of each target's probability given its source, its end token included.

        `to` is as in `search`.
        """
        tagged, lines = tag_sources(self, checked_lines("sources", sources), to), checked_lines("targets", targets)
        if len(tagged) != len(lines):
            raise InputError(f"there are {len(tagged)} sources, but {len(lines)} targets")
        return self.score_ids(self.vocabulary.encode(tagged), self.vocabulary.encode_targets(lines, tagged))

    def score_ids(self, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> list[float]:
        """Like `score`, but each sentence is a list of ids. No end token is added."""
        if len(sources) != len(targets):
            raise InputError(f"there are {len(sources)} sources, but {len(targets)} targets")
        for name, sentences in (("source", sources), ("target", targets)):
            for number, ids in enumerate(sentences, 1):
                self._check_ids(ids, f"{name} {number}")
        return [float(each.sum()) for each in log_probabilities(self._network(), sources, targets)]

    def _check_ids(self, sentence: Sequence[int], name: str) -> None:
        ids = np.asarray(sentence)
        if ids.ndim != 1 or (ids.size and not np.issubdtype(ids.dtype, np.integer)):
            raise TypeError(f"{name} must be a list of integer ids")
        if len(ids) > (limit := scoring_limit(self.config)):
            raise InputError(f"{name} has {len(ids):,} tokens; the limit for scoring is {limit:,}")
        if len(wrong := ids[(ids < 0) | (ids >= len(self.vocabulary))]):
            raise InputError(f"{name} has the id {wrong[0]}, but the vocabulary's are 0 to {len(self.vocabulary) - 1}")

    def _network(self, search: Search | None = None) -> Network:
        """The model as this search computes it. Without a search it has its full precision, as scores do."""
        mesh = parallel.make_mesh(jax.local_devices())
        return Network(self._members(mesh, search), mesh, self.vocabulary.absent_ids)

    def _members(self, mesh: Mesh, search: Search | None) -> tuple[Member, ...]:
        params, config, device = self._weights.replicas(mesh), self.model.config, mesh.devices[0]
        if search is None:
            return (Member(self.model, params),)
        types = number_types(self.model, device, self.precision, is_exact=search.decode.search == "exact")
        model = self.model.clone(config=config.model_copy(update={"dtype": types.activations}))
        return (Member(model, params, self._weights.matrices(mesh, types.products), types.cache),)


def search_lines(translator: Translator, plan: SearchPlan, sentences: Iterable[str]) -> list[list[Any]]:
    """`Translator.search`, with its options settled."""
    lines = checked_lines("sentences", sentences, plan.first_line)
    segments = as_segments(lines, plan, translator.vocabulary)
    results = search_segments(translator, plan, segments)
    if plan.details:
        return list(map(_counting_tags_as_words, lines, segments, results))
    return [[Translation(h.text, h.score, h.log_prob, h.ids) for h in result.nbest] for result in results]


def search_segments(translator: Translator, plan: SearchPlan, segments: Sequence[Segment]) -> list[Result]:
    """The result for each line, or for each passage of a document."""
    model = Model(translator._network(plan.search), translator._network(), translator.vocabulary, plan)
    if plan.split == "sentences" and any(map(may_be_message, segments)):
        results = translate_messages(model, segments)
    elif plan.split == "sentences" or plan.glossary:
        results = translate_lines(model, segments)
    else:  # the plain path
        results = translate_segments(model, segments)
    _warn_of_shortfalls(segments, results, plan)
    return results


def _warn_of_shortfalls(segments: Sequence[Segment], results: Sequence[Result], plan: SearchPlan) -> None:
    """One warning for all the lines that have each kind."""

    def lines_with(shortfall: Shortfall) -> list[int]:
        return sorted({s.line_number for s, r in zip(segments, results, strict=True) if shortfall in r.shortfalls})

    if lossy := lines_with(Shortfall.LOST_CHARACTER):
        log.warning(f"{_name_lines(lossy)}: a character is left out, since the model wrote its unknown token for it")
    if kept := lines_with(Shortfall.KEPT_SOURCE):
        log.warning(f"{_name_lines(kept)}: some text is left as it is, since no translation of it passed the check")
    if too_long := lines_with(Shortfall.IN_PIECES):
        count = len({segment.line_number for segment in segments})
        log.warning(
            f"{len(too_long):,} of {count:,} lines had more than the model's {plan.max_source_tokens} tokens in one "
            f"segment, which is translated in chunks: {_name_lines(too_long)}"
        )
    if truncated := lines_with(Shortfall.TRUNCATED):
        log.warning(f"{_name_lines(truncated)}: only the first {plan.max_source_tokens:,} tokens are read")
    if (cut_off := lines_with(Shortfall.CUT_OFF)) and (limit := plan.search.decode.max_length):
        log.warning(f"{_name_lines(cut_off)}: the output ends at its `max_length={limit}`")
    elif cut_off:
        log.warning(
            f"{_name_lines(cut_off)}: the output is cut off at its limit, the source's length plus "
            f"{plan.search.decode.max_extra_length} tokens; `max_extra_length` raises it"
        )


def _name_lines(numbers: Sequence[int]) -> str:
    named = ", ".join(f"line {number}" for number in numbers[:MAX_LINES_NAMED])
    return named if len(numbers) <= MAX_LINES_NAMED else f"{named} and {len(numbers) - MAX_LINES_NAMED:,} more"


def _counting_tags_as_words(line: str, segment: Segment, result: Result) -> list[DetailedTranslation]:
    """The hypotheses, with alignments that count the tags that the user's line starts with."""
    shift = len(line.split()) - len(segment.text.split())
    return [
        hypothesis._replace(alignment=sorted((source + shift, target) for source, target in hypothesis.alignment))
        for hypothesis in result.nbest
    ]


def tag_sources(translator: Translator, lines: Sequence[str], to: str | None = None) -> list[str]:
    """Each whole line, with the tags that a search would give it."""
    plan = SearchPlan.resolve({"to": to}, translator.config, translator.vocabulary)
    return [segment.tagged() for segment in as_segments(lines, plan, translator.vocabulary)]


def scoring_limit(config: Config) -> int:
    return min(MAX_SCORED_TOKENS, position_limit(config) or MAX_SCORED_TOKENS)
