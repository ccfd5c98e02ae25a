"""Trains several recipes with several seeds each, in a folder that jobs can share and come back to."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from t2t_jax.base import files
from t2t_jax.base.errors import Diverged, InputError
from t2t_jax.config import Config, Role, own_settings, roles, settings_with
from t2t_jax.config.auto import chosen_keys
from t2t_jax.data import sources
from t2t_jax.devices import parallel
from t2t_jax.store.lock import Busy, locked
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.tools.report.runs import Recipe, read_run, recipe_of, stored_recipe
from t2t_jax.tools.report.seeds import Group, check_metric, compare_groups
from t2t_jax.tools.table3 import TABLE3, table3_configs
from t2t_jax.tools.variations import combinations, describe_settings, folder_name, short_hash, with_preset_values
from t2t_jax.training.command import read_command
from t2t_jax.training.resuming import kept_values
from t2t_jax.training.starting import new_run
from t2t_jax.training.step import Custom
from t2t_jax.training.train import train

log = logging.getLogger(__name__)
MAX_RUNS = 1000
SEED_STRIDE = 997  # between a row's seeds where `train.seed` is varied, so that rows share none
POLL_SECONDS = 2
CLAIMS = ".claims"  # in the sweep's folder: a lock for each run and corpus


class SweepRow(NamedTuple):
    """One recipe of a sweep."""

    name: str
    config: Config
    corpus: WorkFolder  # holds its prepared data, which other rows may share
    runs: dict[int, WorkFolder]  # by seed


class PlannedRun(NamedTuple):
    """One run of a row."""

    config: Config
    corpus: WorkFolder
    work: WorkFolder
    recipe: Recipe  # what its result will depend on


def sweep(
    config: Config,
    workdir: files.PathLike,
    vary: Mapping[str, Sequence[Any]] | None = None,
    *,
    seeds: int = 1,
    metric: str | None = None,
    data_dir: files.PathLike | None = None,
    init_from: files.PathLike | None = None,
    on_data_ready: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Trains every combination of some settings with several seeds, and compares them on the validation set.

    Finished runs are kept, and stopped ones resume. If several processes make the same call, they divide the runs among
    themselves.

    Args:
        config: The settings that all runs have.
        workdir: The sweep's folder. Each run has a work folder in it, such as `model.dropout=0.1/seed0`.
        vary: The values of each dotted key, such as `{"model.dropout": [0.1, 0.3]}`.
        seeds: The number of runs of each combination. Their seeds count up from `train.seed`.
        metric: The metric for comparing rows: "valid_chrf", "valid_f1", "valid_bleu", "valid_loss", "valid_rougeL" or
            "valid_exact_match". By default it is the first of these that the task has.
        data_dir: Where datasets are looked for and downloaded to.
        init_from: A model that every run starts from.
        on_data_ready: Called on every host between the data step and training.

    Returns:
        `metric` and `rows`. Each row has a `name`, its `settings`, and its work folders under `runs`. `diverged` lists
        the runs that diverged. `seeds`, `mean` and `std` describe the remaining runs. `baseline` names the row that
        this row is compared with. `difference` and `p_value` are the result of that comparison, and `stands_out` says
        whether the difference exceeds the variation between seeds. A value that cannot be computed, such as `std` with
        one seed, is None.
    """
    vary, root = vary or {}, files.path(workdir)
    check_metric(metric)
    for key, values in vary.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise InputError(f"{key} needs a list of values to vary over, not {values!r}")
    _check_size(math.prod(map(len, vary.values())), seeds)

    rows, settings, stride = [], [], SEED_STRIDE if "train.seed" in vary else 1
    for each in combinations(config, vary):
        settings.append(varied := {key: each.flat()[key] for key in vary})
        own_seeds = [each.train.seed + stride * number for number in range(seeds)]
        runs = {seed: WorkFolder(root / folder_name(varied) / f"seed{seed}") for seed in own_seeds}
        rows.append(SweepRow(describe_settings(varied), each, WorkFolder(root / _corpus_name(each, init_from)), runs))
    _train_rows(_as_begun(rows), root, data_dir, init_from, on_data_ready)

    def compare() -> dict[str, Any]:
        runs = [[read_run(work.root) for work in row.runs.values()] for row in rows]
        return compare_groups([Group(row.name, own) for row, own in zip(rows, runs, strict=True)], metric)

    found = parallel.on_first_host(compare)
    return found | {"rows": [{"settings": each} | row for each, row in zip(settings, found["rows"], strict=True)]}


def sweep_table3(
    base: Config,
    workdir: files.PathLike,
    *,
    rows: Sequence[str] | None = None,
    data_dir: files.PathLike | None = None,
    on_data_ready: Callable[[], None] | None = None,
    seeds: int = 1,
) -> list[str]:
    """Runs the `sweep` of the paper's Table 3, with each row in `workdir/ROW`.

    Args:
        base: The settings of the base row. The other rows change its sizes by the same factors as in the paper.
        workdir: The sweep's folder.
        rows: Names, such as "C-layers2", or groups, such as "C". By default, all.
        data_dir: Where datasets are looked for and downloaded to.
        on_data_ready: Called on every host between the data step and training.
        seeds: The number of runs of each row. Those after the first are in `workdir/ROW-seedN`.

    Returns:
        The work folders of those rows.
    """
    configs, root, first = table3_configs(base), files.path(workdir), base.train.seed
    groups = {name: {name, name.partition("-")[0]} for name in TABLE3}
    if unknown := set(rows or ()).difference(*groups.values()):
        raise InputError(f"Table 3 has no row {min(unknown)!r}; its rows are {', '.join(TABLE3)}")
    _check_size(len(TABLE3), seeds)
    table = []
    for name, config in configs.items():
        further = {seed: WorkFolder(root / f"{name}-seed{seed}") for seed in range(first + 1, first + seeds)}
        table.append(SweepRow(name, config, WorkFolder(root / "corpus"), {first: WorkFolder(root / name)} | further))
    chosen = [row for row in _as_begun(table) if not rows or groups[row.name] & set(rows)]
    _train_rows(chosen, root, data_dir, None, on_data_ready)
    return [str(work.root) for row in chosen for work in row.runs.values()]


def _check_size(rows: int, seeds: int) -> None:
    if not 1 <= rows * seeds <= MAX_RUNS:
        raise InputError(f"a sweep has from 1 to {MAX_RUNS:,} runs, not {rows:,} rows of {seeds:,} seeds")


def _corpus_name(config: Config, init_from: files.PathLike | None) -> str:
    """Equal for configs with equal prepared data. With `train.auto`, that depends on which values the user set."""
    settings = settings_with(config, Role.TOKENS, *roles.NAME_THE_TEXT) | sources.map_files(config, sources.absolute)
    own = sorted(own_settings(config).keys() & settings.keys()) if config.train.auto else None
    return f"corpus-{short_hash([settings, own, init_from and sources.absolute(init_from)])}"


def _as_begun(rows: Sequence[SweepRow]) -> list[SweepRow]:
    """If the preset has changed since the sweep began, all runs get its earlier values, and new ones too."""
    runs = [(row, work) for row in rows for work in row.runs.values()]
    first_begun = parallel.on_first_host(lambda: next((i for i, (_, w) in enumerate(runs) if w.saved_steps()), None))
    if first_begun is None:
        return list(rows)
    begun, work = runs[first_begun]
    record, today, left_out = work.record(), begun.config.flat(), {"train.seed", *chosen_keys(begun.config)}
    kept = kept_values(record, begun.config) if record else {}
    values = {key: value for key, value in kept.items() if value != today[key] and key not in left_out}
    return [row._replace(config=with_preset_values(row.config, values)) for row in rows]


@parallel.outside_callers_mesh()
def _train_rows(
    rows: Sequence[SweepRow],
    root: Path,
    data_dir: files.PathLike | None,
    init_from: files.PathLike | None,
    on_data_ready: Callable[[], None] | None,
) -> None:
    """Returns once every run has finished or diverged, in this process or in another. All hosts must call it."""
    _check_rows(rows, root)
    by_row = [_plan(row, root, data_dir, init_from) for row in rows]
    runs = [run for of_one_seed in zip(*by_row, strict=True) for run in of_one_seed]  # so that every row soon has one
    parallel.on_first_host(lambda: _refuse_other_runs(runs))
    if on_data_ready:
        on_data_ready()

    left = runs
    while left := [run for run in left if not _try_to_train(run, root, data_dir, init_from)]:
        log.info("waiting for the jobs that train %s", ", ".join(str(run.work.root) for run in left))
        while parallel.on_first_host(lambda: all(_is_taken(run.work, root) for run in left)):
            time.sleep(POLL_SECONDS)
    parallel.on_first_host(lambda: _refuse_other_runs(runs))  # a file may have been edited meanwhile
    if not parallel.on_first_host(lambda: any(run.work.results.exists() for run in runs)):
        raise InputError(f"every run has diverged; {runs[0].work.diverged} says how")


def _check_rows(rows: Sequence[SweepRow], root: Path) -> None:
    if WorkFolder(root).config.exists():
        raise InputError(f"{root}: holds a run or a model, but a sweep needs a folder of its own")
    seen: dict[Config, SweepRow] = {}
    for row in rows:
        if pipes := [name for name in sources.file_names(row.config) if sources.is_pipe(name)]:
            raise InputError(f"{pipes[0]}: is a pipe, but each run of a sweep reads its files anew; give a file")
        for seed in row.runs:
            if (twin := seen.setdefault(row.config.replace({"train.seed": seed}), row)) is not row:
                raise InputError(f"the rows {twin.name} and {row.name} would have the same run")


def _plan(
    row: SweepRow, root: Path, data_dir: files.PathLike | None, init_from: files.PathLike | None
) -> list[PlannedRun]:
    """A row's runs, once its corpus is prepared and it has passed the checks that `train` would make."""
    with contextlib.ExitStack() as stack:
        while not parallel.on_first_host(lambda: _claim(row.corpus, root, stack)):
            log.info("waiting for another job to prepare %s", row.corpus.root)
            while parallel.on_first_host(lambda: _is_taken(row.corpus, root)):
                time.sleep(POLL_SECONDS)
        try:
            run = stack.enter_context(
                new_run(read_command(row.config, row.corpus, init_from, data_dir, None, Custom()))
            )
        except InputError as error:
            raise error.within(f"with {row.name}") from error
    if not run.data.sets("valid"):
        raise InputError("a sweep scores on a validation set", "give `data.valid`, or raise data.holdout")
    recipe = recipe_of(run.record)
    return [
        PlannedRun(row.config.replace({"train.seed": seed}), row.corpus, work, recipe | {"train.seed": seed})
        for seed, work in row.runs.items()
    ]


def _has_ended(work: WorkFolder) -> bool:
    return work.results.exists() or work.diverged.exists()


def _refuse_other_runs(runs: Sequence[PlannedRun]) -> None:
    for run in runs:
        if not (_has_ended(run.work) or run.work.saved_steps()):  # it holds nothing, and will start anew
            continue
        stored = stored_recipe(run.work)
        differences = [f"{key} was {stored[key]}, not {now}" for key, now in run.recipe.items() if stored[key] != now]
        if differences:
            raise InputError(
                f"{run.work.root}: was trained with other settings or on another corpus ({'; '.join(differences)})",
                "give the earlier ones, or choose another `workdir`",
            )


def _try_to_train(
    run: PlannedRun, root: Path, data_dir: files.PathLike | None, init_from: files.PathLike | None
) -> bool:
    """Returns whether the run has ended. If not, another job has it."""
    with contextlib.ExitStack() as stack:
        is_ours = parallel.on_first_host(lambda: not _has_ended(run.work) and _claim(run.work, root, stack))
        has_ended = parallel.on_first_host(lambda: _has_ended(run.work))  # another job may just have let go of it
        if has_ended or not is_ours:
            return has_ended
        parallel.on_first_host(lambda: _refuse_other_runs([run]))
        log.info("training %s", run.work.root)
        options: dict[str, Any] = {"data_dir": data_dir, "init_from": init_from, "data_from": run.corpus.root}
        try:
            train(run.config, run.work.root, test=False, **options)
        except Diverged as error:
            log.warning("the sweep goes on without %s: %s", run.work.root, error)
            parallel.on_first_host(functools.partial(files.write, run.work.diverged, f"{error}\n"))
    jax.clear_caches()  # or the programs of all rows would pile up
    return True


def _claim(work: WorkFolder, root: Path, stack: contextlib.ExitStack) -> bool:
    """Keeps other jobs off a folder until `stack` closes or this one is killed, unless one of them was first."""
    folder = root / CLAIMS / str(work.root.relative_to(root))
    if not files.is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(locked(folder))
    except Busy:
        return False
    return True


def _is_taken(work: WorkFolder, root: Path) -> bool:
    with contextlib.ExitStack() as stack:
        return not _claim(work, root, stack)
