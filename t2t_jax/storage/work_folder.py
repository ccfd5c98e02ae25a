"""A work folder: what it holds, and whether a run may go on in it."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from t2t_jax import files
from t2t_jax.config import Config, restore_config
from t2t_jax.data.prepare import prepare_corpus
from t2t_jax.data.prepared import Prepared, token_digests
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.errors import InputError
from t2t_jax.storage.lock import locked

log = logging.getLogger(__name__)
# The model's settings that trained weights do not depend on.
FREE_SETTINGS = tuple(
    f"model.{key}" for key in ("dropout", "attention_dropout", "init_scale", "dtype", "attention_kernel")
)
# The settings that a finished run can change and still be what its config says.
AFTERWARDS = re.compile(
    r"data\.|decode\.|model\.(dtype|attention_kernel)|train\.(steps|.*_every|keep|average|micro|shard|max)"
)


class WorkFolder:
    """`root` may be in a bucket. `local` is on this host: the same folder, or one in the cache."""

    def __init__(self, location: files.PathLike) -> None:
        self.root = self.local = files.path(location)
        if files.is_remote(location):
            self.local = files.cache_folder() / "work" / hashlib.sha256(str(self.root).encode()).hexdigest()[:16]
        self.config, self.results = self.root / "config.json", self.root / "results.json"
        self.data, self.checkpoints, self.model = (self.root / name for name in ("data", "checkpoints", "model"))

    def stored_config(self) -> Config:
        return restore_config(files.read_json(self.config, "config")["config"], self.config)

    def test_outputs(self) -> list[tuple[str, ...]]:
        """The source, output and reference of each test sentence, once they have been scored."""
        paths = [self.root / "outputs" / f"test.{kind}" for kind in ("src", "hyp", "ref")]
        if not all(path.exists() for path in paths):
            return []
        return list(zip(*(path.read_bytes().decode().removesuffix("\n").split("\n") for path in paths), strict=False))

    @contextlib.contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Locks the folder, once it is known that nothing of the user's would be overwritten."""
        if self.config.exists():
            if "weights" in files.read_json(self.config, "format_version", "config"):
                raise InputError(f"{self.root}: is a model folder; give it to --init-from, and a new --workdir")
        elif self.root.exists() and not self.root.is_dir():
            raise InputError(f"{self.root}: is a file, but the work folder must be a folder")
        else:
            for name in ("data", "checkpoints", "model", "results.json", "metrics.jsonl", "outputs", ".scratch"):
                if (self.root / name).exists():
                    raise InputError(f"{self.root}: has {name!r} but no config.json; choose another --workdir")
        self.local.mkdir(parents=True, exist_ok=True)
        with locked(self.root):
            if not self.config.exists():
                self._store(config, {})
            yield

    def prepare(
        self,
        config: Config,
        data_dir: files.PathLike | None,
        vocabulary: Vocabulary | None = None,
        shared: Path | None = None,
    ) -> Prepared:
        """Checks `config` against any checkpoints, prepares the data or copies `shared`, and stores `config`."""
        steps = []
        if self.checkpoints.exists():
            from t2t_jax.storage.checkpoints import saved_steps  # Orbax is slow to load

            steps = saved_steps(self.checkpoints)
        if steps:
            self._check_resume(config, steps[-1])
        if shared and not steps:
            Prepared(shared).copy_to(self.data)
        downloads = files.path(data_dir) if data_dir else files.cache_folder() / "data"
        frozen = files.read_json(self.config, "tokens")["tokens"] if steps else None
        prepared = prepare_corpus(config, self.data, self.local / ".scratch", downloads, vocabulary, frozen)
        self._store(config, token_digests(prepared.manifest))
        return prepared

    def _store(self, config: Config, tokens: dict[str, str]) -> None:
        stored = {"format_version": files.FORMAT_VERSION, "config": config.model_dump(mode="json"), "tokens": tokens}
        files.write_json(self.config, stored)

    def _check_resume(self, config: Config, step: int) -> None:
        old, new = self.stored_config().flat(), config.flat()
        changes = {key: f"{key} was {old[key]} and is now {new[key]}" for key in new if old[key] != new[key]}
        fixed = [key for key in changes if key.startswith(("model.", "train.optimizer")) and key not in FREE_SETTINGS]
        if fixed:
            raise InputError(f"{self.root}: cannot resume, because {'; '.join(changes[key] for key in fixed)}")
        if config.train.steps < step:
            raise InputError(f"{self.root}: is already at step {step}, past train.steps = {config.train.steps}")
        if config.train.steps == step and (late := [changes[key] for key in changes if not AFTERWARDS.match(key)]):
            raise InputError(f"{self.root}: has finished, but {'; '.join(late)}; choose another --workdir")
        for key in changes:
            if not key.startswith("data."):
                log.warning(changes[key])
