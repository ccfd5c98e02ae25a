"""The ways to get a `Translator` from files: one model, a mean of checkpoints, an import, or an ensemble."""

import os
from collections.abc import Sequence
from typing import NoReturn

from jax.sharding import Mesh

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import same_direction
from t2t_jax.decode.network import Member
from t2t_jax.decode.precision import Precision, check_precision
from t2t_jax.decode.programs import Search
from t2t_jax.model.custom import ModelMaker, build_model, check_parts
from t2t_jax.store.loading import load_average, load_model
from t2t_jax.store.model_folder import Trained
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.translate.translator import Translator


def load(
    folder: files.PathLike,
    *,
    model: ModelMaker | None = None,
    ensemble: Sequence[files.PathLike] = (),
    precision: Precision | None = None,
) -> Translator:
    """Opens a trained model.

    Args:
        folder: A model folder, a checkpoint such as DIR/checkpoints/1500, or a work folder. A finished work folder
            gives its final model. An unfinished one gives its best checkpoint if `train.select` is set, and otherwise
            its latest.
        model: For a custom model, the `model` argument that was given to `train`. A model with other parts is refused.
        ensemble: The folders of further models with the same vocabulary. All the models' probabilities are averaged.
        precision: The type of a search's matrix products: "float32", "bfloat16", "float16" or "int8". By default it
            is a 16-bit type where the processor is faster in one. `score` and the weights are not affected.

    Returns:
        The model, ready to translate.
    """
    if isinstance(ensemble, str | os.PathLike):
        raise TypeError("ensemble must be a list of folders, not one folder")
    check_precision(precision)
    folders = [folder, *ensemble]
    members = [_as_trained(load_model(files.path(each), model), model, each, precision) for each in folders]
    return Ensemble(members, names=[str(each) for each in folders]) if len(members) > 1 else members[0]


def average(workdir: files.PathLike, last: int = 5, *, model: ModelMaker | None = None) -> Translator:
    """Averages a run's checkpoints, as the paper does (section 6.1).

    Args:
        workdir: A work folder.
        last: How many of its last checkpoints to take. If it has fewer, all are taken.
        model: For a custom model, the `model` argument that was given to `train`.

    Returns:
        The model whose weights are their mean.
    """
    return _as_trained(load_average(WorkFolder(workdir), last, model), model, workdir)


def _as_trained(
    trained: Trained, model: ModelMaker | None, name: files.PathLike, precision: Precision | None = None
) -> Translator:
    """Weights often fit a model with other parts, and would give nonsense in it."""
    check_parts(trained.config.model, build_model(trained.config.model, len(trained.vocabulary), model), str(name))
    return Translator(*trained, model, precision=precision)


def import_model(
    source: files.PathLike,
    *,
    langs: str | None = None,
    source_prefix: str | None = None,
    revision: str | None = None,
    task: str | None = None,
) -> Translator:
    """Reads a model in transformers' format: Marian, the T5 family, BART, mBART-50, M2M-100 or NLLB-200.

    Args:
        source: A folder, or a Hugging Face name such as "google-t5/t5-small".
        langs: The languages, such as "en-de". A T5 model uses the task prefix that its checkpoint lists for this pair.
            Without `langs`, it keeps every listed prefix, and the option `to` chooses one when you translate.
        source_prefix: Your own task prefix, which a T5 model is given before every sentence. It may be empty.
        revision: A branch, tag or commit of a Hugging Face name.
        task: "translation" or "text". By default it is text for a model that does not translate, such as BART.

    Returns:
        The model. `save` writes it as a model folder.
    """
    from t2t_jax import convert  # which a model that only translates never loads

    return Translator(*convert.read(source, langs, source_prefix, revision, task))


class Ensemble(Translator):
    """A `Translator` that predicts each token by the mean of several models' probabilities.

    It has the first model's settings, but the shortest `data.max_length` of them all. Its `model` and `params` are
    the first model's.

    Args:
        members: Models with one vocabulary, task and direction. Their sizes may differ.
        names: What to call each in an error message.
    """

    def __init__(self, members: Sequence[Translator], names: Sequence[str]) -> None:
        for index, (member, name) in enumerate(zip(members, names, strict=True)):
            for earlier, earlier_name in zip(members[:index], names, strict=False):
                if difference := _difference(member, earlier):
                    raise InputError(f"{name} cannot be in an ensemble with {earlier_name}: {difference}")
        first = members[0]
        max_length = min(member.config.data.max_length for member in members)
        super().__init__(first.config, first.vocabulary, first._weights.held, first.model, precision=first.precision)
        self._weights = first._weights
        self.config = self.config.replace({"data.max_length": max_length})
        self.members = tuple(members)

    def save(self, folder: files.PathLike) -> NoReturn:
        """Refuses, since a model folder holds one model."""
        raise InputError("an ensemble cannot be saved, since a model folder holds one model; save each of its models")

    def export(self, folder: files.PathLike, format: str, *, quantization: str = "float32") -> NoReturn:
        """Refuses, since an export holds one model."""
        raise InputError("an ensemble cannot be exported, since an export holds one model; export each of its models")

    def _members(self, mesh: Mesh, search: Search | None) -> tuple[Member, ...]:
        return tuple(member for each in self.members for member in each._members(mesh, search))


def _difference(one: Translator, other: Translator) -> str | None:
    """What keeps `one` from working with `other`, if anything does."""
    ours, theirs = one.config.data, other.config.data
    if ours.task != theirs.task:
        return f"its task is {ours.task}, not {theirs.task}"
    is_bilingual = not one.vocabulary.needs_target_tag  # a multilingual model's direction is in each line's tag
    if is_bilingual and ours.languages and theirs.languages and not same_direction(ours.languages, theirs.languages):
        return f"its direction is {ours.langs}, not {theirs.langs}"
    if one.vocabulary.source_prefix != other.vocabulary.source_prefix:
        return f"its source prefix is {one.vocabulary.source_prefix!r}, not {other.vocabulary.source_prefix!r}"
    if one.vocabulary.pieces != other.vocabulary.pieces:
        return "it has another vocabulary (vocab.file lets a run use another run's)"
    return None
