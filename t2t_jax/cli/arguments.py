"""Groups of flags that several commands share."""

import argparse
import itertools
import os
import re
import shlex
import string
import sys
from pathlib import Path
from typing import Any, NoReturn

from t2t_jax.cli.output import show
from t2t_jax.corpus.reading import FORMATS

STYLES = ("sacrebleu", "paper", "multi30k")


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and never drops a value in silence."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        show(f"{self.prog}: error: {message} (see --help)", sys.stderr)
        self.exit(2)


class _StoreOnce(argparse.Action):
    """Refuses a second, different value. argparse's own action would keep only the last."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        given = vars(args).setdefault("flags_given", {})
        if given.setdefault(self.dest, value) != value:
            parser.error(f"{flag} is given twice, as {given[self.dest]} and as {value}")
        setattr(args, self.dest, value)


class _YesOrNo(_StoreOnce):
    """A flag, and its opposite that starts with --no-."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        super().__call__(parser, args, not str(flag).startswith("--no-"), flag)


class _Corpus(_StoreOnce):
    """Two aligned files, or one that holds both sides. With a list as its default, it is repeatable."""

    def __call__(self, parser: Any, args: argparse.Namespace, files: Any, flag: str | None = None) -> None:
        name = flag or "CORPUS"
        if len(files) > 2:
            parser.error(f"{name} takes one file or two, not {len(files)}; {_quoting_advice(files)}")
        if len(files) == 2 and all(file.lower().endswith(".parquet") for file in files):
            parser.error(f"{name} takes two files as two aligned sides, not as shards; {_quoting_advice(files)}")
        if self.default is None:
            super().__call__(parser, args, files, flag)
        else:
            setattr(args, self.dest, [*getattr(args, self.dest), files])


def _quoting_advice(files: list[str]) -> str:
    """For shards that the shell has put in the place of one pattern, or of one for each side."""
    patterns = []
    for _, group in itertools.groupby(files, key=lambda file: re.sub(r"\d", "", "".join(Path(file).suffixes))):
        names = list(group)
        start = _common_start(names).rstrip(string.digits)
        end = _common_start([name.removeprefix(start)[::-1] for name in names])[::-1].lstrip(string.digits)
        patterns.append(f"{start}*{end}" if len(names) > 1 else "")
    example = patterns if len(patterns) <= 2 and all(patterns) else ["shards/train-*.parquet"]
    return f"give shards as a pattern in quotes, such as {shlex.join(example)}"


def _common_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (characters are what is wanted)


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def step_range(text: str) -> tuple[int, int]:
    first, _, last = text.partition(":")
    if not (first.isdecimal() and last.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected FIRST:LAST, such as 100:105, not {text!r}")
    return int(first), int(last)


def add_config(parser: Parser, name: str = "config", **options: Any) -> None:
    options = {"metavar": "CONFIG", "help": "a preset's name or a TOML file"} | options
    parser.add_argument(name, **options)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting; repeatable")


def add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder, a work folder, or DIR/checkpoints/STEP")


def add_device(parser: Any) -> None:
    parser.add_argument("--device", choices=("tpu", "gpu", "cpu"), help="fail unless JAX can use this device")


def add_corpus(parser: Parser, name: str, what: str, **options: Any) -> None:
    text = f"{what}: two aligned files, or one with both languages; a quoted pattern matches several files"
    parser.add_argument(name, nargs="+", action=_Corpus, metavar="FILE", help=text, **options)


def add_encoding(parser: Parser) -> None:
    parser.add_argument("--encoding", help="the encoding of files that are not Unicode, such as cp1252")


def add_reading(parser: Parser) -> None:
    parser.add_argument("--langs", metavar="SRC-TGT", help="source and target language, such as en-de")
    add_encoding(parser)
    parser.add_argument("--corpus-format", choices=FORMATS, help="the format, if it is not detected")
    parser.add_argument("--columns", metavar="A,B", help="source and target column, by name or by number from 1")
    parser.add_argument("--header", "--no-header", action=_YesOrNo, nargs=0, help="whether a table has a header row")


def add_data(parser: Parser) -> None:
    parser.add_argument(
        "--workdir", required=True, metavar="DIR", help="the work folder for all output, local or gs://"
    )
    add_corpus(parser, "--train", "training pairs (repeatable)", default=[])
    add_corpus(
        parser, "--valid", "validation pairs (repeatable; the first set selects the best checkpoint)", default=[]
    )
    add_corpus(parser, "--test", "test pairs (repeatable)", default=[])
    parser.add_argument("--data-dir", metavar="DIR", help="the folder that datasets are downloaded to and read from")
    add_reading(parser)


def add_search(parser: Parser) -> None:
    parser.add_argument(
        "--search", choices=("exact", "fast"), help="the paper's beam search, or one that prunes unlikely hypotheses"
    )
    parser.add_argument("--beam-size", type=int, metavar="N", help="1 is greedy (default: the model's setting)")
    parser.add_argument("--alpha", type=float, metavar="A", help="length penalty exponent; higher gives longer output")
    parser.add_argument(
        "--length-penalty", choices=("paper", "power"), help="divide scores by ((5 + length) / 6)^A, or by length^A"
    )
    parser.add_argument(
        "--min-length-ratio", type=float, metavar="R", help="make beam search write at least R times the source length"
    )
    parser.add_argument(
        "--max-extra-length", type=int, metavar="N", help="limit the output to the source length plus N tokens"
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16", "float16", "int8"),
        help="the type of the search's matrix products (default: 16 bits where the processor is faster in them)",
    )


def add_generation(parser: Parser) -> None:
    parser.add_argument(
        "--min-length", type=int, metavar="N", help="minimum output length in tokens, including the end token"
    )
    parser.add_argument(
        "--max-length",
        type=int,
        metavar="N",
        help="maximum output length, including start and end tokens; overrides --max-extra-length and --min-length",
    )
    parser.add_argument("--no-repeat-ngram", type=int, metavar="N", help="never repeat a sequence of N tokens")
    parser.add_argument("--truncate", action="store_true", help="for the text task: cut off inputs that are too long")


def add_mbr(parser: Parser) -> None:
    text = "minimum Bayes risk decoding: of N candidates, choose the one most similar to the others by chrF"
    parser.add_argument("--mbr", type=int, metavar="N", help=text)


def add_split(parser: Parser, default: str) -> None:
    text = f"split lines into sentences and protect markup, or split only lines that are too long (default: {default})"
    parser.add_argument("--split", choices=("sentences", "long"), help=text)


def add_glossary(parser: Parser) -> None:
    add_corpus(parser, "--glossary", "terms and their required translations")


def add_ensemble(parser: Parser) -> None:
    text = "more models with the same vocabulary, whose probabilities are averaged with MODEL's"
    parser.add_argument("--ensemble", nargs="+", action="extend", metavar="MODEL", help=text)


def add_one_side(parser: Parser) -> None:
    parser.add_argument("--corpus-format", choices=("text", "sgml"), help="the format, if it is not detected")
    add_encoding(parser)


def add_streams(parser: Parser) -> None:
    parser.add_argument("--input", default="-", metavar="FILE", help="default: standard input")
    parser.add_argument("--output", default="-", metavar="FILE", help="default: standard output")
    add_one_side(parser)


def add_scoring(parser: Parser, confidence: bool = True) -> None:
    parser.add_argument("--style", choices=STYLES, help="how to compute BLEU (default: sacrebleu)")
    if confidence:
        parser.add_argument("--confidence", action="store_true", help="add a bootstrap 95%% interval")
    parser.add_argument("--tokenize", metavar="NAME", help="sacreBLEU's tokeniser, such as 13a, zh or char")


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def add_hosts(parser: Parser) -> None:
    group = parser.add_argument_group("devices and hosts (Cloud TPU pods and Slurm are detected)")
    add_device(group)
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument(
        "--coordinator-port", type=int, metavar="PORT", help="the port of process 0, on a TPU pod or under Slurm"
    )
    group.add_argument("--num-processes", type=int, metavar="N", help="the number of processes")
    group.add_argument("--process-id", type=int, metavar="I", help="this process's number, from 0")
    group.add_argument("--startup-timeout", type=int, default=600, metavar="S", help="seconds to wait for all hosts")


def add_init_from(parser: Parser) -> None:
    parser.add_argument("--init-from", metavar="MODEL", help="start from this model's weights and vocabulary")


def add_metric(parser: Parser) -> None:
    text = "the validation metric that runs are compared by, such as valid_chrf (the default) or valid_loss"
    parser.add_argument("--metric", metavar="NAME", help=text)


def add_target(parser: Parser) -> None:
    parser.add_argument("--to", metavar="LANG", help="the target language of a multilingual model")
