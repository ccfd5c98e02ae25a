"""The commands and their flags."""

import argparse
from collections.abc import Callable, Sequence

from t2t_jax import __version__
from t2t_jax.cli.arguments import (
    Parser,
    add_config,
    add_corpus,
    add_data,
    add_device,
    add_encoding,
    add_ensemble,
    add_generation,
    add_glossary,
    add_hosts,
    add_init_from,
    add_json,
    add_mbr,
    add_metric,
    add_model,
    add_one_side,
    add_reading,
    add_scoring,
    add_search,
    add_split,
    add_streams,
    add_target,
    numbers,
    step_range,
)
from t2t_jax.cli.streams import SUFFIXES


def make_parser() -> Parser:
    top = Parser(
        prog="t2t-jax",
        description='"Attention Is All You Need" in JAX.',
        epilog="example: t2t-jax train demo --workdir runs/demo",
    )
    top.add_argument("--version", action="version", version=__version__)
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str, groups: Sequence[Callable[[Parser], None]]) -> Parser:
        parser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n  t2t-jax {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        for add in groups:
            add(parser)
        return parser

    parser = command(
        "train",
        "train a model or resume a run, and score the test set",
        "auto --workdir runs/mine --train train.en train.de --langs en-de",
        (),
    )
    add_config(parser, nargs="?", help="a preset's name or a TOML file (default: resume the run in --workdir)")
    for add in (add_data, add_hosts, add_json, add_init_from):
        add(parser)
    parser.add_argument(
        "--profile", type=step_range, metavar="FIRST:LAST", help="write a JAX trace of these steps to DIR/profile"
    )

    command(
        "prepare",
        "read and tokenise the data without training, and report on it",
        "auto --workdir runs/mine --train pairs.tsv --langs en-de",
        (add_config, add_data, add_json, add_init_from),
    )

    parser = command(
        "translate",
        "translate lines of text, or the prose of a document",
        "runs/demo --input text.en --output text.de",
        (add_model, add_streams, add_search, add_generation, add_mbr, add_device, add_target, add_ensemble),
    )
    parser.add_argument(
        "--format", choices=SUFFIXES, help="the input's format (default: from its suffix, or text for a pipe)"
    )
    add_split(parser, default="sentences, but long with --nbest")
    add_glossary(parser)
    parser.add_argument("--no-fuzzy", action="store_true", help="do not mark new entries of a PO file for review")
    parser.add_argument("--nbest", type=int, default=1, metavar="N", help="write the N best, as JSON Lines")
    parser.add_argument("--jsonl", action="store_true", help="write JSON Lines, with scores")
    parser.add_argument(
        "--details", action="store_true", help="write JSON Lines with word alignments and token log-probabilities"
    )
    prefixes = parser.add_mutually_exclusive_group()
    prefixes.add_argument("--prefix", metavar="TEXT", help="text that every translation must start with")
    prefixes.add_argument("--prefixes", metavar="FILE", help="a file with one prefix for each input line")
    sampling = parser.add_argument_group("sampling (any of these turns it on)")
    sampling.add_argument("--sample", action="store_true", help="sample at random instead of using beam search")
    sampling.add_argument("--temperature", type=float, metavar="T", help="default: 1")
    sampling.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    sampling.add_argument("--top-p", type=float, metavar="P", help="sample from the top P of the probability mass")
    sampling.add_argument("--seed", type=int, metavar="N", help="default: 0")

    parser = command(
        "evaluate",
        "translate a test set and score it",
        "runs/mine --test test.en test.de",
        (
            add_model,
            add_reading,
            add_search,
            add_generation,
            add_mbr,
            add_scoring,
            add_device,
            add_json,
            add_target,
            add_ensemble,
        ),
    )
    add_split(parser, default="long")
    add_glossary(parser)
    add_corpus(parser, "--test", "the test pairs", required=True)

    parser = command(
        "score",
        "print the log-probability of each sentence pair",
        "runs/mine test.en test.de",
        (add_model, add_reading, add_device, add_json, add_target, add_ensemble),
    )
    add_corpus(parser, "corpus", "the pairs")

    parser = command(
        "bleu",
        "score a file of translations",
        "output.de reference.de --lang de",
        (add_scoring, add_one_side, add_json),
    )
    parser.add_argument("hypotheses", metavar="HYP", help="the translations")
    parser.add_argument("references", metavar="REF", nargs="+", help="one file for each reference")
    parser.add_argument("--lang", help="the target language, which selects BLEU's tokeniser")

    parser = command(
        "compare",
        "test whether systems differ on a test set, by paired bootstrap (use sweep to compare over seeds)",
        "reference.de baseline.de new.de --lang de",
        (add_one_side, add_json),
    )
    add_scoring(parser, confidence=False)  # it always gives intervals
    parser.add_argument("reference", metavar="REF", help="the reference")
    parser.add_argument("baseline", metavar="HYP", help="the baseline's translations")
    parser.add_argument("systems", metavar="HYP", nargs="+", help="the translations of each other system")
    parser.add_argument("--lang", help="the target language, which selects BLEU's tokeniser")

    parser = command("average", "average a run's last checkpoints", "runs/mine --last 5 --output models/mine", ())
    parser.add_argument("workdir", metavar="DIR", help="a work folder")
    parser.add_argument("--last", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--output", required=True, metavar="MODEL", help="the new model folder")

    parser = command(
        "info", "show settings, parameters and training FLOPs", "base_ende --set model.num_layers=4", (add_json,)
    )
    add_config(parser, metavar="CONFIG|MODEL", help="a preset's name, a TOML file, a model folder or a work folder")

    parser = command(
        "plan",
        "estimate a run's cost on GPUs or TPUs, without needing one",
        "base_ende --gpu h100",
        (add_config, add_json, add_init_from),
    )
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--tpu", metavar="TYPE", help="such as v4-8, v5e-8, v5p-16 or v6e-32")
    target.add_argument("--gpu", metavar="TYPE", help="t4, l4, v100, a100, h100 or rtx4090; h100-8 is eight of them")
    parser.add_argument("--hlo", metavar="FILE", help="save the compiled program as HLO text")

    parser = command("check", "test and time this machine's devices, without data", "base_ende", (add_hosts, add_json))
    add_config(parser, nargs="?", help="a preset's name or a TOML file (default: base_ende, or on a CPU multi30k)")
    parser.add_argument(
        "--workdir", metavar="DIR", help="where to write a test checkpoint (default: a temporary folder)"
    )

    parser = command(
        "import",
        "import a Marian, T5, BART, mBART-50, M2M-100 or NLLB-200 model",
        "google-t5/t5-small --langs en-de --output models/t5",
        (),
    )
    parser.add_argument("source", metavar="SOURCE", help="a folder in transformers' format, or a Hugging Face name")
    parser.add_argument("--output", required=True, metavar="MODEL", help="the new model folder")
    parser.add_argument("--langs", metavar="SRC-TGT", help="such as en-de; for T5, this selects the task prefix")
    parser.add_argument("--source-prefix", metavar="TEXT", help="for T5: a task prefix to put before every input")
    parser.add_argument("--task", choices=("translation", "text"), help="default: text if the model does not translate")
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit on Hugging Face")

    parser = command(
        "export",
        "write a model for transformers or CTranslate2",
        "runs/mine --format ctranslate2 --output mine-ct2",
        (add_model,),
    )
    parser.add_argument("--format", required=True, choices=("transformers", "ctranslate2"), help="the library")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--quantization", default="float32", choices=("float32", "float16", "int8"), help="for CTranslate2"
    )

    command(
        "parse",
        "write a parse tree for each tokenised sentence",
        "runs/gum --input sentences.txt",
        (add_model, add_streams, add_search, add_device),
    )

    parser = command("evalb", "score trees by EVALB's rules", "gold.ptb parsed.ptb", (add_encoding, add_json))
    parser.add_argument("gold", metavar="GOLD", help="the reference trees")
    parser.add_argument("test", metavar="TEST", help="the trees to score")
    parser.add_argument("--params", metavar="FILE", help="EVALB's parameter file (default: as COLLINS.prm)")
    parser.add_argument("--gold-tags", action="store_true", help="score TEST with GOLD's part-of-speech tags")

    parser = command(
        "attention", "draw where a model attends", 'runs/demo "The dog sees the cat." --output map.html', (add_model,)
    )
    parser.add_argument("sentence", metavar="SENTENCE", help="the source sentence")
    parser.add_argument("--output", required=True, metavar="FILE", help="ending in .html, .pdf, .svg or .png")
    parser.add_argument("--target", metavar="TEXT", help="the target sentence (default: the model's translation)")
    picture = parser.add_argument_group("for a picture")
    text = "words joined by lines, as in the paper, or heat maps (default: lines, but grid for a .png without --word)"
    picture.add_argument("--style", choices=("lines", "grid"), help=text)
    picture.add_argument("--kind", choices=("encoder", "decoder", "cross"), help="default: encoder, or all in a grid")
    picture.add_argument("--layer", type=int, metavar="N", help="from 1 (default: the last, or all in a grid)")
    picture.add_argument("--heads", type=numbers, nargs="+", metavar="N,N", help="from 1, such as 5,6 (default: all)")
    picture.add_argument("--word", metavar="WORD", help="draw only the lines from this word, for all heads together")

    parser = command(
        "sweep",
        "train several settings with several seeds each, and test which differences are significant",
        "auto --vary model.dropout=0.1,0.3 --seeds 3 --workdir runs/dropout --train pairs.tsv --langs en-de",
        (add_data, add_hosts, add_json, add_init_from, add_metric),
    )
    add_config(parser, help="a preset's name or a TOML file; or table3, for the paper's Table 3")
    text = "the values of a setting, such as 0.1,0.3 or, for lists, [],[a],[a,b]; repeatable"
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help=text)
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="seeds for each combination (default: 1)")
    table3 = parser.add_argument_group("for table3")
    table3.add_argument("--base", metavar="CONFIG", help="the base row: a preset's name or a TOML file")
    table3.add_argument(
        "--rows", nargs="+", action="extend", metavar="ROW", help="only these rows or groups, such as base A C-layers2"
    )

    parser = command(
        "report", "make a table or a page about runs", "runs/table3 runs/demo --output report.html", (add_metric,)
    )
    parser.add_argument("workdirs", metavar="DIR", nargs="+", help="work folders, or a sweep's folder")
    parser.add_argument("--output", metavar="FILE", help="an .html page, or an .md, .tex or .csv table")
    parser.add_argument("--table", type=int, choices=(2, 3, 4), help="make this table of the paper, in its layout")
    return top
