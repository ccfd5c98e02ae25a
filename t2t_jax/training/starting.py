"""`new_run`: from a command to the run that it starts. `resumed_run` shares the functions below it."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, Role, own_settings, roles, settings_with
from t2t_jax.config.auto import CorpusProfile, describe_choices, fit_to_corpus
from t2t_jax.convert.fine_tuning import BY_ID, check_initial_model, ready_to_train, tuning_rate
from t2t_jax.data.augment.window import check_vocabulary
from t2t_jax.data.prepared import DataDraft, Prepared
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.data.vocab_files import load_vocabulary
from t2t_jax.devices import parallel
from t2t_jax.model.custom import ModelMaker, build_model, describe_variant
from t2t_jax.model.transformer import init_params, param_shapes
from t2t_jax.store.loading import load_model
from t2t_jax.store.model_folder import Trained, check_params
from t2t_jax.store.work_folder import RunRecord, Start, WorkFolder
from t2t_jax.tasks import fit_limit, fit_rows, fit_to_task, task_for
from t2t_jax.training.command import Command
from t2t_jax.training.layout import settle_for_devices
from t2t_jax.training.run import Run
from t2t_jax.training.step import Custom
from t2t_jax.training.trainable import Names, join, names_of, select, trained_names

log = logging.getLogger(__name__)
LORA_RATE_FACTOR = 10


@contextlib.contextmanager
def new_run(command: Command) -> Iterator[Run]:
    """The run for a folder without checkpoints, which it holds until the block ends. All hosts must call it."""
    work = command.work
    initial, start = load_initial_model(command)
    if initial:
        config = asked_settings(command, initial.config, rate_for(command, initial))
        check_initial_model(initial, config, command.init_from)
        added = _added_weights(command, initial) if command.trains else frozenset()
    else:
        config = asked_settings(command, initial=None, tuning_rate=None)
        _refuse_tuning_settings(config)

    with command.claim(config, start):
        command.on_first_host(work.refuse_finished_model)
        with command.draft_data(config, initial) as draft:
            if config.train.auto:
                corpus = CorpusProfile(**draft.manifest["profile"])
                log.info(describe_choices(config, corpus))
                config = fit_to_corpus(config, corpus)
            command.on_first_host(lambda: check_vocabulary(config, _drafted_vocabulary(draft, work)))
            device_config = check_for_training(command, config, draft.manifest)
            # Nothing in the folder has changed so far, so that a refusal costs no work.
            command.on_first_host(lambda: files.remove_folder(work.checkpoints / "0"))  # an earlier initial model
            command.on_first_host(lambda: draft.install(work.data))
        data = Prepared(work.data)
        record = RunRecord(config, data.tokens, command.to_store(config), command.data_dir, start, data.validation)
        command.on_first_host(lambda: work.store(record))
        run = Run(work, record, device_config, data, command.custom or Custom(), command.profile)
        yield _starting_from(run, initial, added) if initial and command.trains else run


def _refuse_tuning_settings(config: Config) -> None:
    """For a run from random weights."""
    if config.train.needs_init_from or config.train.lora_rank:
        setting = "train.lora_rank" if config.train.lora_rank else "train.needs_init_from"
        raise InputError(f"this config tunes a trained model ({setting})", "name one with `init_from`")
    if config.vocab.grow:
        raise InputError(
            "vocab.grow adds pieces to a trained model's vocabulary",
            "name the model with `init_from`, or for a new model set vocab.size",
        )


def _drafted_vocabulary(draft: DataDraft, work: WorkFolder) -> Vocabulary:
    """A draft leaves out the files that the work folder has already."""
    source, digests = files.path(draft.source), draft.manifest["vocabulary"]
    return load_vocabulary(source if all((source / name).exists() for name in digests) else work.data, digests)


def _added_weights(command: Command, initial: Trained) -> Names:
    """Those that the user's own parts add to the initial model. Any other difference is refused."""
    model = build_model(initial.config.model, len(initial.vocabulary), command.model)
    shapes = param_shapes(model)
    check_params(join(shapes, initial.params), model, f"`init_from` {command.init_from}")
    return names_of(shapes) - names_of(initial.params)


def _starting_from(run: Run, initial: Trained, added: Names) -> Run:
    start, new = ready_to_train(initial, run.data.vocabulary), added
    if added:
        log.info("the initial model lacks these weights, which are initialised: %s", ", ".join(sorted(added)))
        model = build_model(run.device_config.model, len(start.vocabulary), run.custom.model)
        draw = jax.jit(lambda: select(init_params(model, jax.random.key(run.config.train.seed)), added))
        start = start._replace(params=join(start.params, jax.device_get(draw())))
    if len(start.vocabulary) > len(initial.vocabulary):
        new |= {f"embedding/{name}" for name in BY_ID}
    return dataclasses.replace(run, initial=start, new_weights=new)


def load_initial_model(command: Command) -> tuple[Trained | None, Start | None]:
    """The model that `init_from` names, and its path and hash."""
    if command.init_from is None:
        return None, None
    model = read_initial_model(command.config, command.init_from, command.model)
    digest = hashlib.sha256(repr(sorted(model.vocabulary.digests.items())).encode())
    for key, array in sorted(flatten_dict(model.params, sep="/").items()):
        digest.update(key.encode() + np.asarray(array, "<f4").tobytes())
    return model, Start(command.init_from, digest.hexdigest())


def read_initial_model(config: Config, path: files.PathLike, maker: ModelMaker | None = None) -> Trained:
    """The model that a run with these settings is to start from."""
    if config.train.auto:
        raise InputError("train.auto chooses a new model for the corpus", "with `init_from`, use the preset finetune")
    model = load_model(files.path(path), _as_trained(maker))
    return model._replace(config=model.config.replace({"vocab.size": len(model.vocabulary)}))


def _as_trained(maker: ModelMaker | None) -> ModelMaker:
    """A stock model's weights are read as the stock model's, whatever parts they are to be given."""
    return lambda config, vocab_size: build_model(config, vocab_size, maker if config.custom else None)


def rate_for(command: Command, initial: Trained) -> float:
    """The default peak rate of tuning. Adapters start at zero, and have much further to go than the weights."""
    return tuning_rate(initial) * (LORA_RATE_FACTOR if command.config.train.lora_rank else 1)


def asked_settings(command: Command, initial: Config | None, tuning_rate: float | None) -> Config:
    """The command's settings, adapted to the initial model, the task and custom parts, but not yet by `train.auto`."""
    config = fit_to_start(command.config, initial)
    if config.train.needs_init_from and config.train.learning_rate is None:
        config = config.replace({"train.learning_rate": tuning_rate})
    return _mark_custom(config, command.custom) if command.custom else config


def fit_to_start(config: Config, initial: Config | None) -> Config:
    """The settings, adapted to the initial model, if there is one, and to the task."""
    return fit_limit(fit_to_task(_inherit(config, initial) if initial else config), config)


def _inherit(config: Config, initial: Config) -> Config:
    """The initial model's shape and vocabulary replace a preset's. A conflict with the user's settings is an error."""
    own, already_set = own_settings(config), config.flat(only_set=True)
    required = settings_with(initial, Role.SHAPE) | {"vocab.size": initial.vocab.size, "vocab.unit": initial.vocab.unit}
    for key, value in own.items():
        if required.get(key, value) != value:
            raise InputError(f"{key} = {value!r}, but the initial model has {required[key]!r}", "leave the setting out")
    # Training can make a model worse, and then the initial one is the one to keep.
    offered = settings_with(initial, *roles.INHERITED_UNLESS_SET) | {"train.select": "valid_loss"}
    if config.train.needs_init_from:  # Other smoothing would move the validation loss more than a short run does.
        offered["train.label_smoothing"] = initial.train.label_smoothing
    if initial.data.task == "text" and config.data.langs and not initial.data.langs:  # BART is taught to translate
        offered["data.task"] = "translation"
    # The tuned model keeps the initial model's maximum length, unless the user says otherwise.
    source_length, target_length = map(max, config.data.length_limits, initial.data.length_limits)
    lengths = {"data.max_length": source_length}
    if config.data.max_target_length or initial.data.max_target_length:
        lengths["data.max_target_length"] = target_length
    required |= {key: length for key, length in lengths.items() if key not in own}
    log.info("the shape and the vocabulary are those of the initial model")
    return config.replace(required | {key: value for key, value in offered.items() if already_set.get(key) is None})


def _mark_custom(config: Config, custom: Custom) -> Config:
    """Records the user's own parts, so that the run is never resumed or loaded with the built-in ones by mistake."""
    changes: dict[str, Any] = {}
    if variant := describe_variant(build_model(config.model, config.vocab.size, custom.model)):
        changes["model.custom"] = variant
    for name, given in (("optimizer", custom.optimizer), ("objective", custom.objective)):
        if given is not None:
            changes[f"train.{name}"] = "custom"
        elif getattr(config.train, name) == "custom":
            raise InputError(f"train.{name} is 'custom'", f"pass it in Python, as in t2t_jax.train(..., {name}=...)")
    return config.replace(changes)


def check_for_training(command: Command, config: Config, manifest: dict[str, Any]) -> Config:
    """Refuses final settings that could not train on this data, and returns them adapted to this host's devices."""
    if not command.trains:
        return config
    train, hosts = config.train, parallel.gather(config.flat())
    if different := [key for key in hosts[0] if any(host[key] != hosts[0][key] for host in hosts)]:
        raise InputError(f"the hosts were given different settings: {', '.join(different)}")
    if command.profile and not 1 <= command.profile[0] <= command.profile[1] <= train.steps:
        raise InputError(f"`profile` must be FIRST:LAST with 1 ≤ FIRST ≤ LAST ≤ {train.steps}")
    if train.freeze or train.lora_parts:
        trained_names(param_shapes(build_model(config.model, config.vocab.size, command.model)), train)

    figures = [f"valid_{name}" for name in ("loss", *task_for(config).validation_scores)]
    if train.select not in ("last", *figures):
        raise InputError(f"train.select = {train.select!r}, but this task has {', '.join(figures)}")
    if train.select != "last" and not manifest["valid"]["pairs"]:
        if "train.select" in own_settings(command.config) or (command.first_step and command.work.validations()):
            raise InputError("train.select needs a validation set", "give `data.valid`, or raise data.holdout")
        log.warning("there is no validation set to select by, so the model will be the last; `data.valid` gives one")
    if train.both_directions_steps and any(corpus["tags"] for corpus in manifest["train"].get("corpora", [])):
        raise InputError(
            "train.both_directions_steps needs sides that can change places, but these sources start with tags",
            "set it to 0, and give the other direction as a corpus of its own",
        )
    return settle_for_devices(fit_rows(config, manifest["train"]))
