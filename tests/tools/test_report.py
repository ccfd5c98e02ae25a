import csv
import html
import json
import re
import shutil
import subprocess

import pytest

import t2t_jax
from t2t_jax.base import files
from t2t_jax.base.example import Example
from t2t_jax.data.prepared import MANIFEST, write_examples
from t2t_jax.store.work_folder import Output, RunRecord, WorkFolder
from t2t_jax.tools.report import summarize
from t2t_jax.tools.report.references import all_references, references_for
from t2t_jax.tools.report.runs import read_run
from t2t_jax.tools.table3 import table3_configs
from tests.support import ROOT

RELEASED = ROOT / "tests" / "stored" / "v1"
OUTPUTS = [
    Output("A dog.", f"Ein Hund-Mann sieht {n} Katzen.", f"Ein Hund-Mann sieht {n % 7} Katzen.") for n in range(20)
]
LOSSES = {0: 0.5, 10: 3.0, 20: 1.0, 30: 2.0, 40: 4.0}
VALIDATIONS = [{"step": step, "valid_loss": loss, "valid_bleu": step / 2} for step, loss in LOSSES.items()]


def write_run(folder, settings=(), metrics=VALIDATIONS, preset="demo", **results):
    """A work folder that holds only what a report reads. With any `results`, the run has finished."""
    work = WorkFolder(folder)
    folder.mkdir(parents=True)
    work.store(RunRecord(config := t2t_jax.load_config(preset).replace(dict(settings)), {}, config))
    work.metrics.write_text("".join(json.dumps(record) + "\n" for record in metrics))
    if results:
        defaults = {"test": None, "parameters": 1000, "train_flops": 1e9, "train_seconds": 2.0, "devices": 1}
        work.results.write_text(json.dumps(defaults | results))
    return folder


def scores(outputs, *more_references, **options):
    _, hypotheses, reference = zip(*outputs, strict=True)
    return t2t_jax.score_translations(hypotheses, reference, *more_references, **options)


def rows(table):
    header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in body]


def page_of(folders, tmp_path):
    t2t_jax.report(folders, tmp_path / "report.html")
    return (tmp_path / "report.html").read_text("utf-8")


def test_released_work_folders_report_and_one_path_needs_no_list():
    table = t2t_jax.report([RELEASED])
    assert table == t2t_jax.report(RELEASED) == t2t_jax.report(str(RELEASED))
    assert [(row["Run"], row["Steps"]) for row in rows(table)] == [("adam", "4"), ("muon", "4")]
    assert "MFU" not in table and "Wall time" not in table
    with pytest.raises(t2t_jax.InputError, match="at least one"):
        t2t_jax.report([])


def test_runs_are_found_once_at_any_depth_and_named_by_what_tells_them_apart(tmp_path):
    for name in ("alone", "x/big/seed0", "x/small/seed0", "y/big/seed0", "y/big/seed1", ".trash/gone"):
        write_run(tmp_path / name)
    (tmp_path / "x" / "loop").symlink_to(tmp_path)
    (tmp_path / "y" / "latest").symlink_to(tmp_path / "alone")
    (tmp_path / "y" / "metrics.jsonl").write_text("of another program")
    names = [row["Run"] for row in rows(t2t_jax.report(tmp_path))]
    assert names == ["alone", "x/big/seed0", "small/seed0", "y/big/seed0", "seed1"]


def test_a_custom_model_has_its_parameter_count_once_it_has_finished(tmp_path):
    write_run(tmp_path / "done", {"model.custom": "attention=Rotary"}, parameters=1234)
    write_run(tmp_path / "running", {"model.custom": "attention=Rotary"})
    assert [row["Parameters"] for row in rows(t2t_jax.report(tmp_path))] == ["1,234", ""]


@pytest.mark.parametrize(
    ("select", "results", "step"),
    [
        ("last", {"model_steps": [30, 40]}, 40),
        ("valid_loss", {"model_steps": [30]}, 30),
        ("valid_loss", {"model_steps": [10, 20, 30]}, 20),
        ("valid_bleu", {"model_steps": [10, 20, 30]}, 30),
        ("valid_loss", {}, 0),  # the best so far, which may be the starting model
        ("valid_loss", {"model_steps": None}, None),  # the model of an earlier finish
    ],
)
def test_validation_figures_are_the_selected_checkpoints(tmp_path, select, results, step):
    summary = summarize(write_run(tmp_path / "run", {"train.select": select}, **results))
    assert (summary["steps"], summary.get("valid_loss")) == (40, LOSSES.get(step))
    assert summary.get("selected_step") == (None if select == "last" else step)


def test_wall_time_and_mfu_are_shown_for_finished_and_running_runs(tmp_path):
    metrics = [{"step": n, "mfu": mfu, "wall_seconds": 30.0 * n} for n, mfu in enumerate([0.01, 0.4, None, 0.5], 1)]
    folders = [write_run(tmp_path / "a" / "run", (), metrics, wall_seconds=93784.2)]
    folders.append(write_run(tmp_path / "b" / "run", (), metrics))
    shown = [(row["Run"], row["Wall time"], row["MFU"]) for row in rows(t2t_jax.report(folders))]
    assert shown == [("a/run", "26:03:04", "40.0%"), ("b/run", "0:02:00", "40.0%")]


def test_the_p100_column_stands_only_beside_the_papers_flops(tmp_path):
    assert "9.5e12" not in t2t_jax.report(write_run(tmp_path / "own", devices=2))
    [row] = rows(t2t_jax.report(write_run(tmp_path / "paper", preset="base_ende", devices=2)))
    assert (row["FLOPs, time × devices × 9.5e12"], row["Paper's FLOPs"]) == ("3.8e+13", "3.3e+18")


def test_each_test_set_has_its_score_and_an_interval_by_its_own_tokeniser(tmp_path):
    sets = {"de": scores(OUTPUTS), "th": scores(OUTPUTS[5:], lang="th")}
    sets["de"]["paper"] = scores(OUTPUTS, style="paper", lang="de")
    folder = write_run(tmp_path / "run", test=sets["de"], test_sets=sets)
    WorkFolder(folder).write_test_outputs(OUTPUTS)
    WorkFolder(folder).write_test_outputs(OUTPUTS[5:], "test.th")
    thai = scores(OUTPUTS[5:], lang="th", confidence=True)
    paper = scores(OUTPUTS, style="paper", lang="de", confidence=True)
    summary = summarize(folder)
    assert summary["test_bleu"] == sets["de"]["bleu"] and summary["test_bleu_interval"] == paper["sacrebleu_interval"]
    assert summary["test_paper_bleu_interval"] == paper["bleu_interval"]
    [row] = rows(t2t_jax.report(folder))
    assert row["Test sacreBLEU (th)"] == f"{thai['bleu']:.1f}" and "Test sacreBLEU" not in row
    assert row["95% interval (th)"] == "{:.1f} to {:.1f}".format(*thai["bleu_interval"])


def test_an_interval_is_left_out_unless_the_files_give_the_stored_score(tmp_path):
    folder = write_run(tmp_path / "run", test=scores(OUTPUTS))
    assert "test_bleu_interval" not in summarize(folder)
    WorkFolder(folder).write_test_outputs([output._replace(hyp="Ein Hund.") for output in OUTPUTS])
    assert "test_bleu_interval" not in summarize(folder)
    WorkFolder(folder).write_test_outputs(OUTPUTS)
    assert "test_bleu_interval" in summarize(folder)


def test_an_interval_counts_every_reference(tmp_path):
    second = [output.hyp if n % 2 else None for n, output in enumerate(OUTPUTS)]
    work = WorkFolder(write_run(tmp_path / "run", test=scores(OUTPUTS, second)))
    work.write_test_outputs(OUTPUTS)
    assert "test_bleu_interval" not in summarize(work.root)
    shutil.copytree(RELEASED / "adam" / "data", work.data)
    examples = [
        Example(src, ref, ref, 1, (more,) if more else ()) for (src, _, ref), more in zip(OUTPUTS, second, strict=True)
    ]
    write_examples(work.data / "test.json", examples)
    manifest = json.loads((work.data / MANIFEST).read_text())
    manifest["files"]["test.json"] = files.sha256(work.data / "test.json")
    (work.data / MANIFEST).write_text(json.dumps(manifest))
    assert summarize(work.root)["test_bleu_interval"] == scores(OUTPUTS, second, confidence=True)["bleu_interval"]


@pytest.mark.slow
def test_the_page_has_a_plot_for_each_validation_set_and_only_the_settings_that_differ(tmp_path):
    name, file = r"<b>$\x$-->", "<script>{{ runs }}.tsv"
    metrics = [{"step": 1, "valid_loss": 2.0, "valid_loss/news": 2.0, f"valid_loss/{name}": 3.0}]
    metrics.append({"step": 2, "loss": 1.0, "objective/kl": 0.5})
    first = write_run(tmp_path / "first", {"train.seed": 7, "data.corpora": [{"files": file}]}, metrics, devices=1)
    page = page_of([first, write_run(tmp_path / "second", (), metrics, devices=1)], tmp_path)
    titles = [html.unescape(title) for title in re.findall(r">(Validation loss[^<]*)</text>", page)]
    assert titles == ["Validation loss (news)", f"Validation loss ({name})"]
    settings = page.partition('<div id="settings">')[2].partition("</div>")[0]
    cells = [html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)</td>", settings)]
    assert cells == ["data.corpora", f"files = {file}", "not set", "train.seed", "7", "0"]
    assert "P100" not in page and "term (kl)" in page and "first and 1 more" in page


def write_seeds(folder, chrfs, settings=(), **record):
    """A finished run for each score."""
    for seed, chrf in enumerate(chrfs):
        work = WorkFolder(
            write_run(folder / f"seed{seed}", {**dict(settings), "train.seed": seed}, valid={"valid_chrf": chrf})
        )
        work.store(work.record()._replace(**record))


def test_runs_that_differ_only_in_seed_are_grouped_and_tested_against_the_first_such_group(tmp_path):
    write_seeds(tmp_path / "a", [30], {"train.steps": 1})
    write_seeds(tmp_path / "b", [20, 21, 22])
    write_seeds(tmp_path / "c", [21, 23], {"model.dropout": 0.2})
    write_seeds(tmp_path / "d", [10, 10], tokens={"source.ids": "other text"})
    write_seeds(tmp_path / "e", [50, 51], validation="another set")
    shutil.copytree(tmp_path / "a", tmp_path / "f")
    write_run(tmp_path / "running", {"train.seed": 9})
    _, table, _ = t2t_jax.report(tmp_path).split("\n\n")
    assert [(row["Seeds"], row["Validation chrF"], row["Difference"], row["Stands out"]) for row in rows(table)] == [
        ("1", "30.00", "+9.00", "cannot be told from one seed"),
        ("3", "21.00 ± 1.00", "", "baseline"),
        ("2", "22.00 ± 1.41", "+1.00", "no"),
        ("2", "10.00 ± 0.00", "-11.00", "yes, worse"),
        ("2", "50.50 ± 0.71", "", "nothing to compare"),
    ]
    _, table, _ = t2t_jax.report([tmp_path / "b", tmp_path / "c"], metric="valid_loss").split("\n\n")
    assert [row["p"] for row in rows(table)] == ["", "1.000"]


def test_the_papers_score_stands_beside_its_recipe_on_parquet_shards(tmp_path):
    files = {"data.train": [["wmt14/de-en/train-*.parquet"]], "data.test": ["wmt14/de-en/test-00000-of-00001.parquet"]}
    [row] = rows(t2t_jax.report(write_run(tmp_path / "paper", preset="base_ende", settings=files)))
    assert row["Paper's test BLEU (WMT)"] == "27.3"


def test_the_output_has_the_format_that_its_name_says_and_names_stay_text(tmp_path):
    runs = [write_run(tmp_path / name, preset="base_ende") for name in ("=1+a_b", "[x] 5%")]
    t2t_jax.report(runs, tmp_path / "t.csv")
    table = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [(row["Run"], row["Paper's test BLEU (WMT)"]) for row in table] == [("'=1+a_b", "27.3"), ("[x] 5%", "27.3")]
    assert all(row["Parameters"].isdigit() for row in table)
    t2t_jax.report(runs, tmp_path / "t.tex")
    tex = (tmp_path / "t.tex").read_text()
    assert tex.startswith(r"\begin{tabular}") and r"=1+a\_b" in tex and r"{[}x] 5\%" in tex
    with pytest.raises(t2t_jax.InputError, match=r"not written as \.pdf"):
        t2t_jax.report(runs, tmp_path / "t.pdf")
    assert not (tmp_path / "t.pdf").exists()


def paper_rows(folder, number):
    return [list(row.values()) for row in rows(t2t_jax.report(folder, table=number).partition("\n\n")[0])]


@pytest.fixture(scope="module")
def for_the_paper(tmp_path_factory):
    """Runs for Tables 2 to 4, with made-up scores."""
    root = tmp_path_factory.mktemp("paper")
    for preset, bleu in (("base_ende", 20.0), ("base_enfr", 30.0), ("big_ende", 22.0)):
        write_run(
            root / "2" / preset, preset=preset, test={"bleu": bleu, "paper": {"bleu": bleu + 1}}, train_flops=1e18
        )
    (root / "3" / "corpus").mkdir(parents=True)
    configs = table3_configs(t2t_jax.load_config("base_ende"))
    for name, config in configs.items():
        results = {
            "valid": {"valid_perplexity": 5.0, "valid_bleu": 25.0},
            "parameters": 63e6 if name != "big" else 214e6,
        }
        write_run(root / "3" / name, config.flat(), **({} if name == "B-dk32" else results))
    write_run(root / "3" / "base-seed1", configs["base"].flat(), valid={"valid_perplexity": 6.0, "valid_bleu": 27.0})
    write_run(root / "4" / "wsj", preset="parsing_wsj", test={"f1": 80.0})
    write_run(root / "4" / "semi", {"data.train": [["more.mrg"]]}, preset="parsing_semi", test={"f1": 85.0})
    return root


def test_table_2_has_a_row_for_each_recipe_and_scoring_and_the_papers_own(for_the_paper):
    assert paper_rows(for_the_paper / "2", 2) == [
        ["Transformer (base model), Vaswani et al., WMT 2014", "27.3", "38.1", "3.3e+18", "3.3e+18"],
        ["Transformer (big), Vaswani et al., WMT 2014", "28.4", "41.8", "2.3e+19", "2.3e+19"],
        ["base_ende / base_enfr, paper-style BLEU", "21.0", "31.0", "1.0e+18", "1.0e+18"],
        ["big_ende, paper-style BLEU", "23.0", "", "1.0e+18", ""],
        ["base_ende / base_enfr, sacreBLEU", "20.0", "30.0", "1.0e+18", "1.0e+18"],
        ["big_ende, sacreBLEU", "22.0", "", "1.0e+18", ""],
    ]


def test_table_3_leaves_blank_what_is_as_in_base_but_its_csv_is_filled_in(for_the_paper, tmp_path, cli):
    table = ["|".join(row) for row in paper_rows(for_the_paper / "3", 3)]
    assert table[:3] == [
        "base|6|512|2048|8|64|64|0.1|0.1|100K|5.50 ± 0.71|26.0 ± 1.4|63|4.92|25.8",
        "(A)||||1|512|512||||5.00|25.0||5.29|24.9",
        "||||4|128|128||||5.00|25.0||5.00|25.5",
    ]
    assert table[6] == "|||||32|||||–|–|–|5.01|25.4" and len(table) == 20
    assert table[-1] == "big||1024|4096|16|||0.3||300K|5.00|25.0|214|4.33|26.4"
    cli("report", for_the_paper / "3", "--table", "3", "--output", tmp_path / "t.csv")
    lines = (tmp_path / "t.csv").read_text().splitlines()
    assert lines[3] == "A-heads4,6,512,2048,4,128,128,0.1,0.1,100000,5.0,25.0,63.0,5.0,25.5"


def test_table_4_claims_wsj_only_for_wsj(for_the_paper, tmp_path):
    assert [row[1:] for row in paper_rows(for_the_paper / "4", 4)] == [
        ["WSJ only, discriminative", "91.3"],
        ["WSJ only, discriminative", "80.0"],
        ["semi-supervised", "92.7"],
        ["semi-supervised", "85.0"],
    ]
    gum = write_run(tmp_path / "gum", {"data.train": [["gum.ptb"]]}, preset="parsing_wsj", test={"f1": 70.0})
    assert "WSJ 23 F1" in t2t_jax.report(for_the_paper / "4", table=4)
    assert "Test F1" in t2t_jax.report(gum, table=4) and paper_rows(gum, 4)[-1][1] == "another treebank"


@pytest.mark.parametrize(
    ("table", "message"), [(2, "translation run"), (3, "sweep table3"), (4, "parsing"), (1, "2, 3")]
)
def test_a_table_that_the_runs_cannot_fill_is_refused(tmp_path, table, message):
    with pytest.raises(t2t_jax.InputError, match=message):
        t2t_jax.report(write_run(tmp_path / "run"), table=table)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_every_table_compiles_and_a_name_is_never_run(for_the_paper, tmp_path):
    names = r"[\undefined{&%$#_^~|<>--", "*"
    own = [
        write_run(tmp_path / name, {"train.seed": len(name)}, test={"bleu": 1.0}, valid={"valid_chrf": len(name)})
        for name in names
    ]
    t2t_jax.report(own, tmp_path / "all.tex")
    t2t_jax.report([for_the_paper / "2", *own], tmp_path / "2.tex", table=2)
    for number in (3, 4):
        t2t_jax.report(for_the_paper / str(number), tmp_path / f"{number}.tex", table=number)
    body = "".join(rf"\input{{{name}.tex}}\par\bigskip" for name in ("all", 2, 3, 4))
    preamble = r"\documentclass{article}\usepackage{booktabs}\usepackage[a3paper,landscape,margin=1cm]{geometry}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert compiled.returncode == 0, compiled.stdout


@pytest.mark.parametrize(
    ("preset", "settings", "names"),
    [
        ("multi30k", {"train.seed": 3}, ["multi30k"]),
        ("multi30k", {"data.train": [["mine.tsv"]]}, []),
        ("multi30k", {"data.langs": "de-en"}, []),
        ("multi30k_long", {}, []),
        ("base_ende", {}, []),
        ("base_enfr", {}, ["base_enfr on Europarl"]),
    ],
)
def test_a_reference_is_drawn_only_for_its_preset_and_for_its_data_or_under_that_name(
    tmp_path, preset, settings, names
):
    assert [
        each.name for each in references_for([read_run(write_run(tmp_path / "run", settings, preset=preset))])
    ] == names


def test_the_references_were_measured_with_todays_presets(tmp_path):
    runs = {each.preset: read_run(write_run(tmp_path / each.preset, preset=each.preset)) for each in all_references()}
    assert {each.preset: each.differences(runs[each.preset]) for each in all_references()} == {
        "multi30k": [],
        "base_enfr": ["train.steps=12000"],
        "base_enfr_fast": ["model.dropout=0.05", "train.steps=3000"],
    }


@pytest.mark.slow
def test_the_page_draws_the_reference_and_says_where_it_is_from(tmp_path):
    page = page_of(write_run(tmp_path / "run", preset="base_enfr"), tmp_path)
    assert page.count(">base_enfr on Europarl</text>") == 2
    assert "not on the whole of WMT" in page and "Unlike run, it had train.steps=12000." in page
