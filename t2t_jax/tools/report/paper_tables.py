"""The paper's Tables 2 to 4 in its layout, filled with the user's runs. Its own figures stand beside, labelled."""

import collections
import json
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, Role, roles, settings_without
from t2t_jax.tools.report.runs import ReportedRun
from t2t_jax.tools.report.summary import TABLE2, scores_of, table3_row
from t2t_jax.tools.report.tables import Table, csv_text, escape_latex, markdown
from t2t_jax.tools.table3 import TABLE3

PAPER = "Vaswani et al."


class Cell(NamedTuple):
    text: str = ""
    value: Any = None  # for CSV, if that is not the text
    tex: str | None = None  # for LaTeX, if that is not the escaped text
    span: int = 1  # the columns that it covers in LaTeX


TableRow = list[Cell]


class PaperTable(NamedTuple):
    titles: list[str]  # for Markdown and CSV
    tex_columns: str
    tex_header: str
    groups: list[list[TableRow]]  # LaTeX draws a rule between them
    note: str

    def markdown(self) -> str:
        rows = [[cell.text for cell in row] for group in self.groups for row in group]
        return f"{markdown(Table(self.titles, rows))}\n\n{self.note}"

    def csv(self) -> str:
        rows = [row for group in self.groups for row in group]
        return csv_text([self.titles, *([x.text if x.value is None else x.value for x in row] for row in rows)])

    def latex(self) -> str:
        narrow = r"{\setlength{\tabcolsep}{3pt}%"  # so that Table 3 fits a page's width
        lines = [narrow, rf"\begin{{tabular}}{{{self.tex_columns}}}", r"\toprule", self.tex_header]
        for group in filter(None, self.groups):
            lines += [r"\midrule", *map(_latex_row, group)]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}%", f"% {self.note}", ""])


def _latex_row(row: TableRow) -> str:
    parts, column = [], 0
    while column < len(row):
        cell = row[column]
        tex = escape_latex(cell.text) if cell.tex is None else cell.tex
        parts.append(rf"\multicolumn{{{cell.span}}}{{c|}}{{{tex}}}" if cell.span > 1 else tex)
        column += cell.span
    return " & ".join(parts) + r" \\"


def _score(value: float | None, digits: int = 1) -> Cell:
    return Cell() if value is None else Cell(f"{value:.{digits}f}", value)


def _flops(value: float | None) -> Cell:
    if value is None:
        return Cell()
    mantissa, exponent = f"{value:.1e}".split("e")
    return Cell(f"{value:.1e}", value, rf"${mantissa} \cdot 10^{{{int(exponent)}}}$")


class Translated(NamedTuple):
    """What Table 2 says of one model on one pair of languages."""

    bleu: float
    flops: float


def table2(runs: Sequence[ReportedRun]) -> PaperTable:
    """BLEU and training cost. Runs of one recipe on several pairs of languages share a row."""
    scored = [run for run in runs if "bleu" in (run.results.get("test") or {})]
    if not scored:
        raise InputError("Table 2 needs a finished translation run that has a test set")
    pairs = sorted(set(map(_pair, scored)))

    def row(label: str, by_pair: dict[str, Translated]) -> TableRow:
        found = [by_pair.get(pair) for pair in pairs]
        bleu = [_score(each.bleu if each else None) for each in found]
        return [Cell(label), *bleu, *(_flops(each.flops if each else None) for each in found)]

    published, paper_style, sacrebleu = [], [], []
    for size, label in (("base", "base model"), ("big", "big")):
        of_paper = {"EN-DE": Translated(*TABLE2[f"{size}_ende"]), "EN-FR": Translated(*TABLE2[f"{size}_enfr"])}
        if of_paper.keys() & set(pairs):
            published.append(row(f"Transformer ({label}), {PAPER}, WMT 2014", of_paper))
    for members in _runs_by_recipe(scored):
        name, results = " / ".join(run.name for run in members), {_pair(run): run.results for run in members}
        own = {pair: Translated(each["test"]["bleu"], each["train_flops"]) for pair, each in results.items()}
        sacrebleu.append(row(f"{name}, sacreBLEU", own))
        in_style = {pair: each["test"]["paper"]["bleu"] for pair, each in results.items() if "paper" in each["test"]}
        if in_style:
            own = {pair: own[pair]._replace(bleu=bleu) for pair, bleu in in_style.items()}
            paper_style.append(row(f"{name}, paper-style BLEU", own))

    count, names = len(pairs), " & ".join(map(escape_latex, pairs))
    header = (
        rf"Model & \multicolumn{{{count}}}{{c}}{{BLEU}} & \multicolumn{{{count}}}{{c}}{{Training Cost (FLOPs)}} \\",
        rf"\cmidrule(lr){{2-{count + 1}}} \cmidrule(lr){{{count + 2}-{2 * count + 1}}}",
        rf" & {names} & {names} \\",
    )
    return PaperTable(
        titles=["Model", *(f"BLEU {pair}" for pair in pairs), *(f"Training cost (FLOPs) {pair}" for pair in pairs)],
        tex_columns="l" + "cc" * count,
        tex_header="\n".join(header),
        groups=[published, paper_style, sacrebleu],
        note="Each run is scored on its first test set, and its FLOPs are counted. The paper's scores are paper-style "
        "BLEU on newstest2014, and its FLOPs are estimated from training time.",
    )


def _pair(run: ReportedRun) -> str:
    return (run.config.data.langs or "test").upper()


def _runs_by_recipe(runs: Sequence[ReportedRun]) -> list[list[ReportedRun]]:
    """The rows of Table 2. The runs of a row have the same model and training, and each its own pair of languages."""
    rows: dict[tuple[str, int], list[ReportedRun]] = collections.defaultdict(list)
    seen = collections.Counter[tuple[str, str]]()
    for run in runs:
        settings = settings_without(run.config, *roles.NAME_THE_TEXT, Role.TOKENS, Role.RUNTIME)
        recipe = json.dumps(settings)
        rows[recipe, seen[recipe, _pair(run)]].append(run)
        seen[recipe, _pair(run)] += 1
    return list(rows.values())


class Setting(NamedTuple):
    """A column of Table 3."""

    title: str
    tex: str
    of: Callable[[Config], float]


SETTINGS = (
    Setting("N", "$N$", lambda config: config.model.num_layers),
    Setting("d_model", r"$d_{\mathrm{model}}$", lambda config: config.model.d_model),
    Setting("d_ff", r"$d_{\mathrm{ff}}$", lambda config: config.model.d_ff),
    Setting("h", "$h$", lambda config: config.model.num_heads),
    Setting("d_k", "$d_k$", lambda config: config.model.key_size),
    Setting("d_v", "$d_v$", lambda config: config.model.value_size),
    Setting("P_drop", "$P_{drop}$", lambda config: config.model.dropout),
    Setting("ε_ls", r"$\epsilon_{ls}$", lambda config: config.train.label_smoothing),
    Setting("train steps", "train", lambda config: config.train.steps),
)


def table3(runs: Sequence[ReportedRun]) -> PaperTable:
    """Variations on the base model. As in the paper, a value that is the base row's is left blank."""
    by_row = {name: own for name in TABLE3 if (own := [run for run in runs if table3_row(run) == name])}
    sweeps = {own.work.root.parent for seeds in by_row.values() for own in seeds}
    if len(sweeps) != 1:
        raise InputError("Table 3 is made from the folder of one `t2t-jax sweep table3`")
    base = _table3_settings(by_row["base"]) if "base" in by_row else None
    groups: dict[str, list[TableRow]] = collections.defaultdict(list)
    for name, seeds in by_row.items():
        cells = _table3_settings(seeds)
        if base and name != "base":
            cells = [cell._replace(text="") if cell == same else cell for cell, same in zip(cells, base, strict=True)]
        *settings, parameters = cells
        group, is_varied, _ = name.partition("-")
        label = Cell("" if groups[group] else f"({group})" if is_varied else name, value=name)
        if name == "E-learned":
            change = "positional embedding instead of sinusoids"
            label = label._replace(text=f"(E) {change}", tex="(E)")
            settings[0] = settings[0]._replace(tex=change, span=len(SETTINGS))
        scores = [_over_seeds(seeds, "valid_perplexity", digits=2), _over_seeds(seeds, "valid_bleu", digits=1)]
        published = [_score(TABLE3[name].perplexity, digits=2), _score(TABLE3[name].bleu)]
        groups[group].append([label, *settings, *scores, parameters, *published])

    top = " & ".join(setting.tex for setting in SETTINGS)
    header = (
        rf" & {top} & PPL & BLEU & params & \multicolumn{{2}}{{c}}{{Paper (WMT)}} \\",
        " &" * len(SETTINGS) + r" steps & (dev) & (dev) & $\times 10^6$ & PPL & BLEU \\",
    )
    titles = ["PPL (dev)", "BLEU (dev)", "params ×10^6", "Paper's PPL (WMT)", "Paper's BLEU (WMT)"]
    return PaperTable(
        titles=["Row", *(setting.title for setting in SETTINGS), *titles],
        tex_columns=f"c|{'c' * len(SETTINGS)}|ccc|cc",
        tex_header="\n".join(header),
        groups=list(groups.values()),
        note="Unlisted values are those of the base row. Perplexities are per word-piece. Several seeds give the mean "
        "and standard deviation. The paper's figures are for its own sizes, on newstest2013.",
    )


def _table3_settings(seeds: Sequence[ReportedRun]) -> TableRow:
    """A cell for each of `SETTINGS`, and last the millions of parameters."""
    *sizes, steps = (setting.of(seeds[0].config) for setting in SETTINGS)
    cells = [Cell(str(size), size) for size in sizes]
    cells.append(Cell(f"{steps // 1000}K" if steps % 1000 == 0 else str(steps), steps))
    millions = next((run.results["parameters"] / 1e6 for run in seeds if "parameters" in run.results), None)
    return [*cells, Cell("–") if millions is None else _score(millions, digits=0 if millions >= 10 else 2)]


def _over_seeds(seeds: Sequence[ReportedRun], key: str, digits: int) -> Cell:
    values = [scores[key] for run in seeds if run.results and key in (scores := scores_of(run))]
    diverged = sum(run.has_diverged for run in seeds)
    if not values:
        return Cell("diverged" if diverged else "–", value="")
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    mean = _score(statistics.fmean(values), digits)
    return mean._replace(text=mean.text + spread + (f" ({diverged} diverged)" if diverged else ""))


WSJ_ONLY, SEMI_SUPERVISED = "WSJ only, discriminative", "semi-supervised"
TABLE4 = {WSJ_ONLY: 91.3, SEMI_SUPERVISED: 92.7}


def table4(runs: Sequence[ReportedRun]) -> PaperTable:
    """English constituency parsing."""
    parsers = [run for run in runs if "f1" in (run.results.get("test") or {})]
    if not parsers:
        raise InputError("Table 4 needs a finished parsing run that has a test set")
    groups = collections.defaultdict[str, list[TableRow]](list)
    for training, f1 in TABLE4.items():
        groups[training].append([Cell(f"Transformer (4 layers), {PAPER}, WSJ 23"), Cell(training), _score(f1)])
    for run in parsers:
        label, training = f"{run.name} ({run.config.model.num_layers} layers)", _treebank(run.config)
        groups[training].append([Cell(label), Cell(training), _score(run.results["test"]["f1"])])
    on_wsj = all(_treebank(run.config) in TABLE4 and not run.config.data.test for run in parsers)
    titles = ["Parser", "Training", "WSJ 23 F1" if on_wsj else "Test F1"]
    return PaperTable(
        titles=titles,
        tex_columns="c|c|c",
        tex_header=" & ".join(rf"\textbf{{{title}}}" for title in titles) + r" \\",
        groups=list(groups.values()),
        note="Each run is scored on its first test set. The paper's scores are on section 23 of WSJ.",
    )


def _treebank(config: Config) -> str:
    data = config.data
    has_own_trees = bool(data.train or data.corpora)
    if data.dataset != "wsj" or (has_own_trees and not data.add_train):
        return "another treebank"
    return SEMI_SUPERVISED if has_own_trees else WSJ_ONLY


PAPER_TABLES = {2: table2, 3: table3, 4: table4}
