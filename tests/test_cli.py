import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from t2t_jax import Vocabulary
from t2t_jax.cli import commands
from t2t_jax.cli.parser import make_parser
from t2t_jax.data.datasets.demo import demo_pairs
from tests.support import finish, spawn, write_corpus

COMMANDS = [name.removeprefix("run_") for name in vars(commands) if name.startswith("run_")]
SOURCES = [source for source, _ in demo_pairs("valid")[:3]]


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path, 3)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses(cli, command):
    example = re.search(r"example:\n  t2t-jax (.*)", cli(command, "--help").out)[1]
    assert make_parser().parse_args(shlex.split(example)).command == command


def test_help_loads_nothing_heavy():
    out, log = finish(spawn("train", "--help", program=("-X", "importtime", "-m", "t2t_jax")))
    assert "--workdir" in out and not re.search(r"\| +(jax|numpy|pydantic|sacrebleu|rich)$", log, re.MULTILINE)


def test_translate_writes_one_line_for_each(cli, trained, translator, tmp_path):
    (tmp_path / "in").write_text(f"\ufeff{SOURCES[0]}\r\n\r\n{SOURCES[1]}", encoding="utf-16-le", newline="")
    cli("translate", trained, "--input", tmp_path / "in", "--output", tmp_path / "out")
    assert (tmp_path / "out").read_text().split("\n") == [*translator.translate([SOURCES[0], "", SOURCES[1]]), ""]


def test_translate_reads_sgml_and_refuses_a_table_of_json(cli, trained, translator, tmp_path):
    (file := tmp_path / "in").write_text(f'<srcset>\n<doc>\n<seg id="1">{SOURCES[0]}</seg>\n</doc>\n</srcset>\n')
    assert cli("translate", trained, "--input", file).out.splitlines() == translator.translate(SOURCES[:1])
    file.write_text('{"en": "a"}\n')
    assert "--format text" in cli("translate", trained, "--input", file, status=2).err
    assert cli("translate", trained, "--input", file, "--corpus-format", "text").out.count("\n") == 1


@pytest.mark.slow
def test_the_command_keeps_what_it_compiles(trained, corpus, tmp_path):
    script = (
        "import os, sys; del os.environ['JAX_COMPILATION_CACHE_DIR']; from t2t_jax.cli import main; sys.exit(main())"
    )
    args = "translate", trained, "--input", corpus[0], "--beam-size", 1
    finish(spawn(*args, program=("-c", script), env={"XDG_CACHE_HOME": str(tmp_path)}))
    assert list(tmp_path.glob("t2t_jax/compiled/*search*"))


def test_nbest_is_one_json_line_for_each_input_line_best_first(cli, trained, corpus):
    records = list(map(json.loads, cli("translate", trained, "--input", corpus[0], "--nbest", 4).out.splitlines()))
    assert [(record["line"], record["source"]) for record in records] == list(enumerate(SOURCES, 1))
    for record in records:
        scores = [hypothesis["score"] for hypothesis in record["nbest"]]
        assert len(scores) == 4 and scores == sorted(scores, reverse=True)
        assert record["translation"] == record["nbest"][0]["text"]


@pytest.mark.slow
def test_sampling_from_the_one_likeliest_token_is_greedy(cli, trained, corpus):
    base = "translate", trained, "--input", corpus[0]
    assert cli(*base, "--top-k", 1, "--seed", 3).out == cli(*base, "--beam-size", 1).out


def test_evaluate_equals_translate_then_bleu(cli, trained, corpus, tmp_path):
    Path(corpus[1]).write_text(Path(corpus[1]).read_text().replace("die", "eine"))
    cli("translate", trained, "--input", corpus[0], "--output", tmp_path / "out")
    scores = json.loads(cli("evaluate", trained, "--test", *corpus, "--json").out)
    assert scores == json.loads(cli("bleu", tmp_path / "out", corpus[1], "--json").out)
    assert set(scores) == {"bleu", "chrf", "chrf++", "signature", "lines"} and 0 < scores["bleu"] < 100
    styled = "--style", "multi30k", "--json"
    assert (
        cli("evaluate", trained, "--test", *corpus, *styled).out
        == cli("bleu", tmp_path / "out", corpus[1], "--lang=de", *styled).out
    )
    standard, paper, _ = cli(
        "evaluate", trained, "--test", *corpus, "--style", "paper", "--confidence"
    ).out.splitlines()
    assert "tok:13a" in standard and "95%" in standard and "paper-style, not sacreBLEU" in paper


def test_score_prints_a_number_for_each_pair(cli, trained, translator, corpus):
    expected = translator.score(*zip(*demo_pairs("valid")[:3], strict=True))
    assert list(map(float, cli("score", trained, *corpus).out.split())) == pytest.approx(expected, abs=1e-5)


def test_info_reads_a_preset_and_a_model(cli, trained):
    assert json.loads(cli("info", "base_ende", "--json").out)["parameters"] == 63_045_632
    expected = json.loads((trained / "results.json").read_text())["parameters"]
    assert json.loads(cli("info", trained / "model", "--json").out)["parameters"] == expected


def test_an_interrupted_output_never_looks_complete(cli, trained, tmp_path, monkeypatch):
    def encode(self, sentences, side="source"):
        if "stop" in map(str.lower, sentences):
            [partial] = set(tmp_path.iterdir()) - {tmp_path / "in", tmp_path / "out"}
            assert partial.read_text().startswith("1\n")
            raise KeyboardInterrupt
        return []

    monkeypatch.setattr(Vocabulary, "encode", encode)
    (tmp_path / "in").write_text("1\n" * 5000 + "Stop\n")  # Numbers are copied, and need no encoding.
    (tmp_path / "out").write_text("older\n")
    cli("translate", trained, "--input", tmp_path / "in", "--output", tmp_path / "out", status=130)
    assert {file.name: file.read_text()[:6] for file in tmp_path.iterdir()} == {"in": "1\n1\n1\n", "out": "older\n"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("train nonesuch --workdir {tmp}/w", "no such config file or preset"),
        ("train demo --workdir {tmp}/w --set model.layers=2", "model.num_layers"),
        ("prepare small --workdir {tmp}/w", "give it with --train"),
        ("prepare small --workdir {tmp}/w --train a b c", "takes one file or two"),
        ("prepare small --workdir {tmp}/w --train {tmp}/absent {file}", "absent"),
        ("prepare small --workdir {file} --train {file} {file}", "must be a folder"),
        ("prepare small --workdir {model}/model --train {file} {file}", "is a model folder"),
        ("translate {tmp}/absent", "no such folder"),
        ("translate {model} --beam-size 0", "beam_size"),
        ("translate {model} --beam-size 2 --nbest 3", "nbest must be"),
        ("translate {model} --temperature 0", "temperature above 0"),
        ("translate {model} --input {file} --output {file}", "is the input too"),
        ("translate {model} --input {file} --output {tmp}", "is a folder"),
        ("translate {model} --device gpu", "finds only cpu"),
        ("prepare demo --workdir s3://bucket/run", "only local paths and gs://"),
        ("info ~nobody-has-this-name/a", "no such config file"),
        ("parse {model}", "trained to translate"),
        ("bleu {file} {tmp}/absent", "absent"),
        ("average {tmp} --output {tmp}/m", "config.json: is missing"),
        ("plan demo --tpu v9-8", "as in v5e-8"),
        ("import {tmp}/absent --output {tmp}/m", "is not a folder"),
    ],
)
def test_a_mistake_ends_with_one_message_and_status_2(cli, trained, tmp_path, corpus, args, message):
    printed = cli(*(arg.format(tmp=tmp_path, model=trained, file=corpus[0]) for arg in args.split()), status=2)
    assert printed.out == "" and printed.err.count("\n") == 1 and message in printed.err


@pytest.mark.slow
def test_typed_lines_are_answered_at_once_and_a_closed_pipe_is_quiet(trained, translator):
    with spawn("translate", trained, stdin=subprocess.PIPE) as process:
        for source, expected in zip(SOURCES, translator.translate(SOURCES), strict=True):
            print(source, file=process.stdin, flush=True)
            assert process.stdout.readline() == expected + "\n"
        process.stdout.close()
        print(SOURCES[0], file=process.stdin, flush=True)
        assert process.stderr.read() == "" and process.wait() == 141
