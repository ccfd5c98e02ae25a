"""Curves of runs that we measured, for a user's run of the same preset to be compared with."""

import importlib.resources
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from t2t_jax.config import Config, Role, preset_of, roles, settings_without
from t2t_jax.tools.report.runs import ReportedRun

Curve = dict[int, float]  # a figure by step


class Reference(NamedTuple):
    """An entry of references.json."""

    name: str
    origin: str  # the data, the hardware and the version that it was measured with
    preset: str
    any_corpus: bool  # whether it is drawn for any corpus in its languages. Its name must then state its own
    settings: dict[str, Any]  # those that it was trained with, where they are not the defaults
    curves: dict[str, Curve]

    @property
    def config(self) -> Config:
        return Config().replace(self.settings)

    def suits(self, run: ReportedRun) -> bool:
        record, data, own = run.work.record(), run.config.data, self.config.data
        if record is None or record.start or preset_of(record.command) != self.preset or data.langs != own.langs:
            return False
        has_own_files = bool(data.train or data.corpora or data.valid)
        return self.any_corpus or (data.dataset == own.dataset and not has_own_files)

    def differences(self, run: ReportedRun) -> list[str]:
        """Its settings that the run does not share, as KEY=VALUE."""
        own = settings_without(self.config, *roles.NAME_THE_TEXT, *roles.INCIDENTAL, Role.SEARCH)
        theirs = run.config.flat()
        return [f"{key}={json.dumps(value)}" for key, value in own.items() if theirs[key] != value]


def all_references() -> list[Reference]:
    entries = json.loads(importlib.resources.files(__package__).joinpath("references.json").read_text("utf-8"))
    for entry in entries:
        entry["curves"] = {key: dict(points) for key, points in entry["curves"].items()}
    return [Reference(**entry) for entry in entries]


def references_for(runs: Sequence[ReportedRun]) -> list[Reference]:
    return [reference for reference in all_references() if any(map(reference.suits, runs))]
