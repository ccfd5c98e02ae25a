"""The commands and their flags."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from t2t_jax import __version__
from t2t_jax.text.corpus import FORMATS

Parser = argparse.ArgumentParser
STYLES = ("sacrebleu", "paper", "multi30k")


class _Parser(Parser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


class _Corpus(argparse.Action):
    """Two aligned files, or one that holds both sides. With a list as its default, it is repeatable."""

    def __call__(self, parser: Parser, args: argparse.Namespace, values: Any, option: str | None = None) -> None:
        if len(values) > 2:
            parser.error(f"{option or 'CORPUS'} takes one file or two, not {len(values)}")
        setattr(args, self.dest, values if self.default is None else [*getattr(args, self.dest), values])


def _step_range(text: str) -> tuple[int, int]:
    first, _, last = text.partition(":")
    if not (first.isdecimal() and last.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected FIRST:LAST, such as 100:105, not {text!r}")
    return int(first), int(last)


def _config(parser: Parser, name: str = "config", **options: Any) -> None:
    options = {"metavar": "CONFIG", "help": "a preset's name or a TOML file"} | options
    parser.add_argument(name, **options)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting; repeatable")


def _model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder or a work folder")


def _device(parser: Any) -> None:
    parser.add_argument("--device", choices=("tpu", "gpu", "cpu"), help="fail unless JAX finds this kind")


def _corpus(parser: Parser, name: str, what: str, **options: Any) -> None:
    text = f"{what}: two aligned files, or one with both sides"
    parser.add_argument(name, nargs="+", action=_Corpus, metavar="FILE", help=text, **options)


def _encoding(parser: Parser) -> None:
    parser.add_argument("--encoding", help="of files that are not Unicode, such as cp1252")


def _reading(parser: Parser) -> None:
    parser.add_argument("--langs", metavar="SRC-TGT", help="source and target language, such as en-de")
    _encoding(parser)
    parser.add_argument("--corpus-format", choices=FORMATS, help="if it cannot be detected")
    parser.add_argument("--columns", metavar="A,B", help="source and target column, by name or by number from 1")
    parser.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether a table has a header row")


def _data(parser: Parser) -> None:
    parser.add_argument("--workdir", required=True, metavar="DIR", help="a local or gs:// folder for all output")
    _corpus(parser, "--train", "training pairs (repeatable)", default=[])
    _corpus(parser, "--valid", "validation pairs")
    _corpus(parser, "--test", "test pairs")
    parser.add_argument("--data-dir", metavar="DIR", help="where datasets are looked for, and downloaded to")
    _reading(parser)


def _search(parser: Parser) -> None:
    parser.add_argument("--beam-size", type=int, metavar="N", help="1 is greedy (default: the model's setting)")
    parser.add_argument("--alpha", type=float, metavar="A", help="the length penalty's exponent")
    parser.add_argument("--length-penalty", choices=("paper", "power"), help="((5 + L) / 6)^A, or L^A")


def _one_side(parser: Parser) -> None:
    parser.add_argument("--corpus-format", choices=("text", "sgml"), help="if it cannot be detected")
    _encoding(parser)


def _streams(parser: Parser) -> None:
    parser.add_argument("--input", default="-", metavar="FILE", help="default: standard input")
    parser.add_argument("--output", default="-", metavar="FILE", help="default: standard output")
    _one_side(parser)


def _scoring(parser: Parser) -> None:
    parser.add_argument("--style", choices=STYLES, help="a tokenised BLEU, to compare with published scores")
    parser.add_argument("--confidence", action="store_true", help="add a bootstrap 95%% interval")
    parser.add_argument("--tokenize", metavar="NAME", help="sacreBLEU's tokeniser, such as 13a, zh or char")


def _json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _hosts(parser: Parser) -> None:
    group = parser.add_argument_group("devices and hosts (Cloud TPU pods and Slurm are detected)")
    _device(group)
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--coordinator-port", type=int, metavar="PORT", help="its port, on a TPU pod or under Slurm")
    group.add_argument("--num-processes", type=int, metavar="N", help="how many take part")
    group.add_argument("--process-id", type=int, metavar="I", help="this one's number, from 0")
    group.add_argument("--startup-timeout", type=int, default=600, metavar="S", help="seconds to wait for the others")


def make_parser() -> Parser:
    top = _Parser(
        prog="t2t-jax",
        description='"Attention Is All You Need" in JAX.',
        epilog="example: t2t-jax train demo --workdir runs/demo",
    )
    top.add_argument("--version", action="version", version=__version__)
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str, groups: Sequence[Any]) -> Parser:
        epilog = f"example:\n  t2t-jax {name} {example}"
        style = argparse.RawDescriptionHelpFormatter
        parser = subparsers.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=style, allow_abbrev=False
        )
        for add in groups:
            add(parser)
        return parser

    for parser in (
        command(
            "train",
            "prepare, train or resume, average, and score the test set",
            "small --workdir runs/mine --train train.en train.de --langs en-de",
            (_config, _data, _hosts, _json),
        ),
        command(
            "prepare",
            "run the data step alone, and describe the data",
            "small --workdir runs/mine --train pairs.tsv --langs en-de",
            (_config, _data, _json),
        ),
    ):
        parser.add_argument("--init-from", metavar="MODEL", help="start from this model's weights and vocabulary")
    subparsers.choices["train"].add_argument(
        "--profile", type=_step_range, metavar="FIRST:LAST", help="write a JAX trace of these steps to DIR/profile"
    )

    parser = command(
        "translate",
        "write one line for each line read",
        "runs/demo --input text.en --output text.de",
        (_model, _streams, _search, _device),
    )
    parser.add_argument("--nbest", type=int, default=1, metavar="N", help="N hypotheses a line, as JSON Lines")
    parser.add_argument("--jsonl", action="store_true", help="write JSON Lines, with scores")
    parser.add_argument("--prefix", metavar="TEXT", help="words that every translation must start with")
    sampling = parser.add_argument_group("sampling (any of these turns it on)")
    sampling.add_argument("--sample", action="store_true", help="draw at random in place of beam search")
    sampling.add_argument("--temperature", type=float, metavar="T", help="default: 1")
    sampling.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    sampling.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest, up to this share")
    sampling.add_argument("--seed", type=int, metavar="N", help="default: 0")

    parser = command(
        "evaluate",
        "translate a test set and score it",
        "runs/mine --test test.en test.de",
        (_model, _reading, _search, _scoring, _device, _json),
    )
    _corpus(parser, "--test", "the test pairs", required=True)

    parser = command(
        "score",
        "print each given pair's log-probability",
        "runs/mine test.en test.de",
        (_model, _reading, _device, _json),
    )
    _corpus(parser, "corpus", "the pairs")

    parser = command(
        "bleu", "score a file of translations", "output.de reference.de --lang de", (_scoring, _one_side, _json)
    )
    parser.add_argument("hypotheses", metavar="HYP", help="the translations")
    parser.add_argument("references", metavar="REF", nargs="+", help="one file for each reference")
    parser.add_argument("--lang", help="the target language, which picks the tokeniser")

    parser = command("average", "average a run's last checkpoints", "runs/mine --last 5 --output models/mine", ())
    parser.add_argument("workdir", metavar="DIR", help="a work folder")
    parser.add_argument("--last", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--output", required=True, metavar="MODEL", help="the new model folder")

    parser = command(
        "info", "show settings, parameters and training FLOPs", "base_ende --set model.num_layers=4", (_json,)
    )
    _config(parser, metavar="CONFIG|MODEL", help="a preset's name, a TOML file, a model folder or a work folder")

    parser = command(
        "plan", "compile a run for TPUs or GPUs, without having them", "base_ende --gpu h100", (_config, _json)
    )
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--tpu", metavar="TYPE", help="such as v4-8, v5e-8, v5p-16 or v6e-32")
    target.add_argument("--gpu", metavar="TYPE", help="t4, a100 or h100; h100-8 is eight of them")
    parser.add_argument("--hlo", metavar="FILE", help="save the optimised program")

    parser = command("check", "test and time this machine's devices, without data", "base_ende", (_hosts, _json))
    _config(parser, nargs="?", help="a preset's name or a TOML file (default: base_ende, or on a CPU multi30k)")
    parser.add_argument("--workdir", metavar="DIR", help="where to try a checkpoint (default: a temporary folder)")

    parser = command(
        "import", "read a Marian model, such as OPUS-MT's", "Helsinki-NLP/opus-mt-en-de --output models/opus", ()
    )
    parser.add_argument("source", metavar="SOURCE", help="a folder in transformers' format, or a Hugging Face name")
    parser.add_argument("--output", required=True, metavar="MODEL", help="the new model folder")

    parser = command(
        "export",
        "write a model for transformers or CTranslate2",
        "runs/mine --format ctranslate2 --output mine-ct2",
        (_model,),
    )
    parser.add_argument("--format", required=True, choices=("transformers", "ctranslate2"), help="the target")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--quantization", default="float32", choices=("float32", "float16", "int8"), help="for CTranslate2"
    )

    command(
        "parse",
        "write a tree for each tokenised sentence",
        "runs/gum --input sentences.txt",
        (_model, _streams, _search, _device),
    )

    parser = command("evalb", "score trees by EVALB's rules", "gold.ptb parsed.ptb", (_encoding, _json))
    parser.add_argument("gold", metavar="GOLD", help="the right trees")
    parser.add_argument("test", metavar="TEST", help="the trees to score")
    parser.add_argument("--params", metavar="FILE", help="EVALB's parameter file (default: as COLLINS.prm)")
    parser.add_argument("--gold-tags", action="store_true", help="score TEST with GOLD's part-of-speech tags")

    parser = command(
        "attention", "draw where a model attends", 'runs/demo "The dog sees the cat." --output map.html', (_model,)
    )
    parser.add_argument("sentence", metavar="SENTENCE", help="the source sentence")
    parser.add_argument("--output", required=True, metavar="FILE", help="ending in .html, .png or .svg")
    parser.add_argument("--target", metavar="TEXT", help="the target sentence (default: the model's translation)")
    parser.add_argument("--kind", choices=("encoder", "decoder", "cross"), help="for a picture (default: all)")
    parser.add_argument("--layer", type=int, metavar="N", help="for a picture, from 1 (default: all)")

    parser = command(
        "sweep", "run the paper's Table 3", "table3 --base table3_small --workdir runs/table3", (_data, _hosts, _json)
    )
    parser.add_argument("table", choices=("table3",), help="the table")
    _config(parser, "--base", dest="config", required=True, help="the base row: a preset's name or a TOML file")
    parser.add_argument("--rows", nargs="+", metavar="ROW", help="only these rows or groups, such as base A C-layers2")

    parser = command("report", "make a page about runs", "runs/table3 runs/demo --output report.html", ())
    parser.add_argument("workdirs", metavar="DIR", nargs="+", help="work folders, or a sweep's folder")
    parser.add_argument("--output", metavar="FILE", help="an .html page or an .md table (the table is also printed)")
    return top
