"""How a command differs from the run that a folder has stored, and which of those changes a run can take."""

import logging
from collections.abc import Iterable

from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import same_direction
from t2t_jax.config import Config, Role, own_settings, role_of, roles
from t2t_jax.data.sources import is_named, training_weights
from t2t_jax.store.work_folder import Change, WorkFolder

log = logging.getLogger(__name__)
# These are no settings, but a change in them is recorded and checked as if they were.
WEIGHTS, VALIDATION = "the corpora's weights", "the validation set"
WAYS_OUT = "choose another `workdir`, or go on with the stored run by giving its folder and no config"


def changes_since(stored: Config, config: Config, step: int) -> list[Change]:
    """Files are left out, since the data step knows them by their content."""
    old, new = stored.flat(), config.flat()
    keys = [key for key in new if old[key] != new[key] and role_of(key) is not Role.FILES]
    before, now = stored.data.languages, config.data.languages
    if not (before and now) or same_direction(before, now):  # the languages are only named, or spelled otherwise
        keys = [key for key in keys if key != "data.langs"]
    changes = [Change(step, key, old[key], new[key]) for key in keys]
    weights = training_weights(stored.data), training_weights(config.data)
    if is_named(stored.data) and is_named(config.data) and weights[0] != weights[1]:
        changes.append(Change(step, WEIGHTS, *weights))
    return changes


def alters_figures(change: Change, select: str) -> bool:
    """Whether the figure that `select` names cannot be compared across this change."""
    if select == "last" or change.setting == "decode.choose_alpha":  # which comes after all validation
        return False
    return change.setting == VALIDATION or (_role(change) is Role.SEARCH and select != "valid_loss")


def check_changes(work: WorkFolder, stored: Config, config: Config, given: Config) -> None:
    """Refuses a config that the checkpoints do not suit, or that would put another run in this one's place."""
    reached = max([*work.saved_steps(), work.finished_step() or 0])
    changes = changes_since(stored, config, reached)

    def changes_of(*kinds: Role) -> list[Change]:
        return [change for change in changes if _role(change) in kinds]

    if fixed := changes_of(*roles.FIXED_BY_CHECKPOINTS):
        raise InputError(f"{work.root}: cannot resume, because {_describe(fixed)}", "choose another `workdir`")
    if stored.vocab.file and not config.vocab.file:
        raise InputError(f"{work.root}: began with a vocab.file, but this command has none", WAYS_OUT)
    if config.train.steps < reached:
        raise InputError(f"{work.root}: is already at step {reached}, past train.steps = {config.train.steps}")
    stays_finished = work.finished_step() is not None and not changes_of(Role.DURATION)
    if (recipe := changes_of(*roles.FIXED_ONCE_FINISHED)) and (config.train.steps == reached or stays_finished):
        raise InputError(f"{work.root}: has finished, but {_describe(recipe)}", "choose another `workdir`")

    requested = {WEIGHTS, *own_settings(given)}
    if config.train.schedule == "inverse_sqrt":  # no update depends on the run's length
        requested.add("train.steps")
    if unasked := [each for each in changes_of(*roles.CHANGED_ONLY_ON_REQUEST) if each.setting not in requested]:
        raise InputError(
            f"{work.root}: {_describe(unasked)}, which this command does not set",
            f"to change a run that has begun, set the new value. Otherwise, {WAYS_OUT}",
        )


def announce_changes(changes: Iterable[Change]) -> None:
    for change in changes:
        is_routine = _role(change) in (Role.RUNTIME, Role.CORPUS)
        log.log(logging.INFO if is_routine else logging.WARNING, "from step %d: %s", change.step, _describe([change]))


def _role(change: Change) -> Role:
    return {WEIGHTS: Role.RECIPE, VALIDATION: Role.CORPUS}.get(change.setting) or role_of(change.setting)


def _describe(changes: Iterable[Change]) -> str:
    return "; ".join(
        f"{change.setting} were {change.was} and are now {change.now}"
        if change.setting == WEIGHTS
        else f"{change.setting} was {change.was} and is now {change.now}"
        for change in changes
    )
