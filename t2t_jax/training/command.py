"""A `Command`: what one call of `train` or `prepare` asks for, completed from the work folder where it says nothing."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import same_direction, split_pair
from t2t_jax.config import Config, Role, own_settings, roles, settings_with
from t2t_jax.data import sources
from t2t_jax.data.prepare import DataRequest, prepare_corpus
from t2t_jax.data.prepared import DataDraft
from t2t_jax.devices import parallel
from t2t_jax.model.custom import ModelMaker
from t2t_jax.model.transformer import Transformer
from t2t_jax.store.lock import Busy
from t2t_jax.store.model_folder import CONFIG, Trained
from t2t_jax.store.work_folder import CHOSEN, RunRecord, Start, WorkFolder
from t2t_jax.tasks import task_for
from t2t_jax.training.step import Custom

T = TypeVar("T")
TEST_SETS = ("data.test", "data.test_sets")


@dataclasses.dataclass(frozen=True)
class Command:
    """`read_command` makes one. `new_run` or `resumed_run` turns it into a `Run`."""

    work: WorkFolder
    config: Config  # as given, before the initial model, `train.auto` or the stored run changes any setting
    is_stored: bool  # whether it is the folder's own command, perhaps with changes
    named_files: frozenset[str]  # those that this very call names
    init_from: str | None
    data_dir: str | None
    data_from: WorkFolder  # whose prepared data it uses, if that is up to date: usually its own
    custom: Custom | None  # the user's own parts, if any. `prepare` has None
    profile: tuple[int, int] | None  # the first and last step to trace
    first_step: int  # the step of the latest checkpoint. A checkpoint of step 0 is only a copy of the initial model

    @property
    def trains(self) -> bool:
        """Whether this is `train`, and not the data step alone."""
        return self.custom is not None

    @property
    def model(self) -> ModelMaker | None:
        return self.custom.model if self.custom else None

    def on_first_host(self, function: Callable[[], T]) -> T:
        """The data step alone starts no JAX backend, and so knows of no other hosts."""
        return parallel.on_first_host(function) if self.trains else function()

    def to_store(self, config: Config) -> Config:
        """The command's settings with absolute paths. `config` is the run's, whose task says what is a path."""
        return self.config.replace(_absolute_files(self.config, config))

    @contextlib.contextmanager
    def claim(self, config: Config, start: Start | None) -> Iterator[None]:
        """Locks the work folder, unless the run would overwrite an input. All hosts must call it."""
        work = self.work

        def lock() -> None:
            names = [name for name in _file_names(config) if not sources.is_gone(name)]
            inputs = [file for name in names for file in sources.matching_files(name)]
            work.refuse_inputs(filter(None, [*inputs, self.data_dir, start and f"{start.path}/{CONFIG}"]))
            stack.enter_context(work.claim(RunRecord(config, {}, self.to_store(config), self.data_dir, start)))
            if max(work.saved_steps(), default=0) != self.first_step:
                raise Busy(f"{work.root}: another run was using this work folder until now", "give the command again")

        with contextlib.ExitStack() as stack:
            self.on_first_host(lock)
            if self.trains:
                work.check_storage()
            yield

    @contextlib.contextmanager
    def draft_data(
        self, config: Config, initial: Trained | None = None, frozen: dict[str, str] | None = None
    ) -> Iterator[DataDraft]:
        """The data step, whose outcome waits in a scratch folder until the block ends. All hosts must call it."""
        task, scratch = task_for(config), self.work.local_copy(self.work.scratch)

        def prepare() -> DataDraft:
            stack.callback(files.remove_folder, scratch)
            request = DataRequest(
                config,
                task,
                data_dir=files.path(self.data_dir) if self.data_dir else files.cache_folder() / "data",
                vocabulary=initial.vocabulary if initial else None,
                frozen=frozen,
                absent=self._absent_files(config),
                start=initial.config.data if initial and task.takes_tags else None,
            )
            return prepare_corpus(request, self.data_from.prepared(), scratch)

        with contextlib.ExitStack() as stack:
            yield DataDraft(*self.on_first_host(prepare))

    def _absent_files(self, config: Config) -> set[str]:
        """The files that the data was prepared from, and that are gone, or were pipes that are not given again."""
        record = self.data_from.record()
        if record is None or self.data_from.prepared() is None:
            return set()
        before, defaults = _absolute_files(record.command, config), Config().flat()
        others = {key: defaults[key] for key, now in _absolute_files(config, config).items() if now != before[key]}
        return {
            name
            for name in _file_names(config.replace(others))
            if sources.is_gone(name) or (name not in self.named_files and sources.is_pipe(name))
        }


def read_command(
    given: Config | Mapping[str, Any] | None,
    work: WorkFolder,
    init_from: files.PathLike | None = None,
    data_dir: files.PathLike | None = None,
    data_from: files.PathLike | None = None,
    custom: Custom | None = None,
    profile: tuple[int, int] | None = None,
) -> Command:
    """From the arguments of `train`. Without a `Config`, it is the folder's own command with the `given` changes."""
    record, first_step = work.record(), max(work.saved_steps(), default=0)
    if isinstance(given, Config):
        config, stated = given, own_settings(given)
        named_files = _file_names(given)
    elif record is None:
        raise InputError(f"{work.root}: holds no run to resume", "to start one, name a config, such as auto")
    elif not (record.knows_command or first_step or init_from):
        raise InputError(
            f"{work.root}: is from before version 0.3, and so does not store what model the run starts from",
            "give the whole command once more",
        )
    else:
        stated = dict(given or {})
        config = record.command.replace(stated)
        named_files = _file_names(config.replace(settings_with(Config(), Role.FILES) | stated))
        if record.start and not (init_from or first_step):
            init_from = record.start.path
    if record and not data_dir and not (isinstance(given, Config) and sources.is_named(given.data)):
        data_dir = record.data_dir

    data_folder = WorkFolder(data_from) if data_from and not first_step else work
    config = _with_stored_data(config, data_folder, has_begun=first_step > 0)
    if custom and isinstance(custom.model, Transformer):
        config = _with_settings_of(custom.model, config)
    if stated.keys() & CHOSEN.values() and "decode.choose_alpha" not in stated:
        config = config.replace({"decode.choose_alpha": False})
    return Command(
        work=work,
        config=config,
        is_stored=not isinstance(given, Config),
        named_files=frozenset(named_files),
        init_from=None if init_from is None else sources.absolute(init_from),
        data_dir=sources.absolute(data_dir) if data_dir else None,
        data_from=data_folder,
        custom=custom,
        profile=profile,
        first_step=first_step,
    )


def _with_stored_data(config: Config, work: WorkFolder, has_begun: bool) -> Config:
    """A config that names no training files uses the stored ones, read as before unless it says otherwise.

    If it names training files but no languages or test sets, a run that has begun keeps its own.
    """
    record, data = work.record(), work.prepared()
    if record is None or data is None:
        return config
    langs, stated, stored = data.manifest["sources"]["langs"], own_settings(config), own_settings(record.command)
    if sources.is_named(config.data):
        if not has_begun:
            return config
        test_sets = {} if stated.keys() & TEST_SETS else {key: stored[key] for key in TEST_SETS if stored.get(key)}
        return config.replace(test_sets | ({} if config.data.langs else {"data.langs": langs}))
    if langs and config.data.languages and not same_direction(config.data.languages, split_pair(langs)):
        raise InputError(f"{work.data}: was prepared for {langs}", f"for {config.data.langs}, name the data again")
    keys = {"data.dataset", "data.add_train", *stored}
    offered = {key: value for key, value in settings_with(record.command, *roles.NAME_THE_TEXT).items() if key in keys}
    taken = {key: value for key, value in offered.items() if stated.get(key) in (None, [])}
    return config.replace(taken | {"data.langs": langs or config.data.langs})


def _with_settings_of(model: Transformer, config: Config) -> Config:
    """A model that is given with a config of its own brings that along, unless the user's settings say otherwise."""
    theirs = {f"model.{key}": value for key, value in model.config.model_dump(exclude={"custom"}).items()}
    for key, value in own_settings(config).items():
        if theirs.get(key, value) != value:
            raise InputError(f"{key} = {value!r}, but the config of `model` has {theirs[key]!r}")
    return config.replace(theirs)


def _file_names(config: Config) -> list[str]:
    return sources.file_names(config, task_for(config).files_in_corpus)


def _absolute_files(settings: Config, run: Config) -> dict[str, Any]:
    return sources.map_files(settings, sources.absolute, task_for(run).files_in_corpus)
