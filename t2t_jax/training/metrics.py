"""`metrics.jsonl` and the TensorBoard events."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import jax

from t2t_jax import files
from t2t_jax.storage.work_folder import WorkFolder

FILE = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Every whole line. A killed run may have left half of one."""
    records = []
    for line in (folder / FILE).read_bytes().splitlines() if (folder / FILE).exists() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


class Metrics:
    """Written by host 0 alone. A bucket takes no appends, so there the files are local until `upload`."""

    def __init__(self, work: WorkFolder, step: int) -> None:
        """Forgets what was logged after the checkpoint at `step`, since the run does that again."""
        self._work, self._board = work, None
        if jax.process_index() == 0:
            from tensorboardX import SummaryWriter

            kept = [r for r in read_metrics(work.root) if r["step"] < step or (r["step"] == step and "loss" in r)]
            files.write(work.local / FILE, "".join(json.dumps(record) + "\n" for record in kept))
            self._board = SummaryWriter(str((work.local / "tensorboard").resolve()), purge_step=step + 1)

    def write(self, step: int, values: dict[str, float]) -> None:
        if self._board:
            finite = {name: value for name, value in values.items() if math.isfinite(value)}
            with (self._work.local / FILE).open("a", encoding="utf-8") as stream:
                stream.write(json.dumps({"step": step, **dict.fromkeys(values), **finite}) + "\n")
            for name, value in finite.items():
                self._board.add_scalar(name, value, step)

    def upload(self) -> None:
        if self._board:
            self._board.flush()
            local, root = self._work.local, self._work.root
            for file in [local / FILE, *(local / "tensorboard").iterdir()] if local is not root else []:
                try:
                    files.copy(file, root / str(file.relative_to(local)))
                except Exception as error:  # no reason to lose the checkpoint that comes next
                    logging.getLogger(__name__).warning("could not upload %s: %s", file.name, error)

    def close(self) -> None:
        if self._board:
            self._board.close()
            self.upload()
