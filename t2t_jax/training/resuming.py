"""`resumed_run`: from a stored run and a command to the run that resumes from its latest checkpoint."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, Role, own_settings, preset_of, roles, settings_with
from t2t_jax.config.auto import LIKE_WMT14_ENDE, chosen_keys, fit_to_corpus
from t2t_jax.data.augment.window import check_vocabulary
from t2t_jax.data.prepared import Prepared
from t2t_jax.store.model_folder import Trained
from t2t_jax.store.work_folder import Change, RunRecord, Start
from t2t_jax.training.changes import VALIDATION, WAYS_OUT, announce_changes, changes_since, check_changes
from t2t_jax.training.command import Command
from t2t_jax.training.run import Run
from t2t_jax.training.starting import asked_settings, check_for_training, load_initial_model, rate_for
from t2t_jax.training.step import Custom

log = logging.getLogger(__name__)


@contextlib.contextmanager
def resumed_run(record: RunRecord, command: Command) -> Iterator[Run]:
    """The run for a folder with checkpoints, which it holds until the block ends. All hosts must call it."""
    work, step = command.work, command.first_step
    if (stored_data := work.prepared()) is None:
        raise InputError(
            f"{work.root}: has checkpoints, but not the data that they were trained on",
            f"put {work.data} back, or prepare the same command in a new folder and copy its data folder there",
        )
    config, start = _resumed_settings(record, command, stored_data)

    with command.claim(config, start):
        command.on_first_host(lambda: check_changes(work, record.config, config, command.config))
        with command.draft_data(config, frozen=record.tokens) as draft:
            device_config = check_for_training(command, config, draft.manifest)
            data = Prepared(work.data, draft.manifest)
            check_vocabulary(config, data.vocabulary)

            # If later checkpoints were lost, the changes that were made after them apply from here on.
            earlier_changes = [change._replace(step=min(change.step, step)) for change in record.changes]
            changes = changes_since(record.config, config, step)
            if record.validation and record.validation != data.validation:
                changes.append(Change(step, VALIDATION, record.validation[:12], data.validation[:12]))
            is_extended = settings_with(record.config, Role.DURATION) != settings_with(config, Role.DURATION)
            stored = record.tokens, command.to_store(config), command.data_dir, start, data.validation
            run = Run(
                work,
                RunRecord(config, *stored, earlier_changes + changes),
                device_config,
                data,
                command.custom or Custom(),
                command.profile,
                first_step=step,
                has_finished=work.finished_step() == step and not is_extended,
            )
            if command.trains and data.manifest != stored_data.manifest:
                from t2t_jax.training.loop import restore  # Orbax is slow to load

                restore(run)  # A checkpoint that cannot be read must refuse the command before the data changes.
            command.on_first_host(lambda: draft.install(work.data))
        if command.trains:
            announce_changes(changes)
        yield run


def _resumed_settings(record: RunRecord, command: Command, data: Prepared) -> tuple[Config, Start | None]:
    """The settings that a new run would get, except for the `kept_values`, and the run's initial model."""
    initial, start = _same_initial_model(record, command)
    # Only a default, for a command that sets no rate. It is the stored rate, unless that was the user's own.
    had_own_rate = record.command.train.learning_rate is not None
    rate = rate_for(command, initial) if initial and had_own_rate else record.config.train.learning_rate
    # If the initial model was not read again, the stored settings have all that the run took from it.
    initial_config = initial.config if initial else record.config
    config = asked_settings(command, initial_config if start else None, rate)

    kept, today, chosen = kept_values(record, command.config), config.flat(), chosen_keys(config)
    if outdated := [f"{key}={value}" for key, value in kept.items() if value != today[key] and key not in chosen]:
        log.info("the run goes on with the values that it began with: %s", " ".join(outdated))
    if not config.train.auto:
        return config.replace(kept), start
    if not (kept or data.profile):
        raise InputError(f"{command.work.root}: was begun without train.auto", WAYS_OUT)
    return fit_to_corpus(config, data.profile or LIKE_WMT14_ENDE, kept), start


def kept_values(record: RunRecord, given: Config) -> dict[str, Any]:
    """The stored values of the settings that the user has never set. A later change of a preset does not reach them."""
    before = record.command
    if record.knows_command and (preset_of(given), given.train.auto) != (preset_of(before), before.train.auto):
        return {}  # Another preset asks for its own values, which `check_changes` then judges.
    not_kept = {*own_settings(given), *own_settings(before), *settings_with(given, *roles.NAMED_BY_EACH_COMMAND)}
    not_kept.add("model.custom")
    return {key: value for key, value in record.config.flat().items() if key not in not_kept and value != "custom"}


def _same_initial_model(record: RunRecord, command: Command) -> tuple[Trained | None, Start | None]:
    """Refuses another initial model than the run's own. The run can still resume if that model was deleted."""
    path = command.init_from
    is_gone = path and record.start and record.start.path == path and not files.path(path).exists()
    if is_gone or (path is None and command.is_stored):
        return None, record.start
    initial, start = load_initial_model(command)
    if (record.knows_command or record.start) and (record.start and record.start.sha256) != (start and start.sha256):
        was = f"the weights that were in {record.start.path}" if record.start else "random weights"
        now = f"`init_from` {path} has others" if start else "this command has no `init_from`"
        raise InputError(f"{command.work.root}: started from {was}, but {now}", WAYS_OUT)
    return initial, start
