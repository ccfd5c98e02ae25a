"""What each command does: read its arguments, call the library, and print."""

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import t2t_jax
from t2t_jax import files
from t2t_jax.cli import process
from t2t_jax.errors import InputError
from t2t_jax.text.corpus import read_aligned, read_sentence_batches

if TYPE_CHECKING:
    from t2t_jax.config import Config


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) not in (None, [])}


def _with_data_flags(config: "Config", args: Namespace) -> "Config":
    flags = _given(args, "train", "valid", "test", "langs", "encoding", "header")
    flags |= {"format": args.corpus_format} if args.corpus_format else {}
    flags |= {"columns": [name.strip() for name in args.columns.split(",")]} if args.columns else {}
    return config.replace({f"data.{key}": value for key, value in flags.items()})


def _run_config(args: Namespace) -> "Config":
    return _with_data_flags(t2t_jax.load_config(args.config, args.set), args)


def _search_options(args: Namespace) -> dict[str, Any]:
    return _given(args, "beam_size", "alpha", "length_penalty")


def _connect(args: Namespace) -> bool:
    """Whether this is the host that prints."""
    import jax

    hosts = _given(args, "device", "coordinator", "coordinator_port", "num_processes", "process_id")
    t2t_jax.connect(**hosts, timeout=args.startup_timeout)
    return jax.process_index() == 0


def _load(args: Namespace) -> "t2t_jax.Translator":
    from t2t_jax.parallel.cluster import use_device

    use_device(args.device)
    return t2t_jax.load(args.model)


def _print(args: Namespace, figures: Any, describe: Callable[[Any], str]) -> None:
    print(json.dumps(figures, indent=2, ensure_ascii=False) if args.json else describe(figures))


def _describe_scores(scores: dict[str, Any]) -> str:
    if "f1" in scores:
        return (
            "F1 {f1:.2f}  precision {precision:.2f}  recall {recall:.2f}  "
            "({sentences} sentences, {errors} errors, {skipped} skipped)"
        ).format(**scores)

    def bleu(score: dict[str, Any], key: str = "bleu", signature: str = "signature") -> str:
        interval = " (95%: {:.2f} to {:.2f})".format(*ends) if (ends := score.get(f"{key}_interval")) else ""
        return f"BLEU {score[key]:.2f}{interval}  {score[signature]}"

    lines = [bleu(scores, "sacrebleu", "sacrebleu_signature")] if "sacrebleu" in scores else []
    lines += [bleu(scores), *([bleu(scores["paper"])] if "paper" in scores else [])]
    return "\n".join([*lines, f"chrF {scores['chrf']:.2f}  ({scores['lines']} lines)"])


def _each_batch(args: Namespace, convert: Callable[[list[str], int], list[str]]) -> None:
    """Streams lines through `convert(lines, number of the first)`."""
    to_file = args.output not in ("-", "/dev/stdout")
    if to_file and os.path.realpath(args.input) == os.path.realpath(args.output):
        raise InputError(f"{args.output}: is the input too, which would be lost")
    with files.replacing(args.output) if to_file else contextlib.nullcontext(sys.stdout.buffer) as output:
        done = 0
        for lines in read_sentence_batches(args.input, args.encoding, args.corpus_format):
            output.write("".join(f"{line}\n" for line in convert(lines, done + 1)).encode())
            output.flush()
            done += len(lines)


def run_train(args: Namespace) -> None:
    from t2t_jax.storage.work_folder import WorkFolder

    config = _run_config(args)

    def describe(results: dict[str, Any]) -> str:
        folder, lines = files.path(args.workdir), []
        if results["test"]:
            lines = [f"< {source}\n> {output}" for source, output, _ in WorkFolder(folder).test_outputs()[:5]]
            lines.append(_describe_scores(results["test"]))
        return "\n".join([*lines, f"the model is in {folder / 'model'}"])

    prints = _connect(args)
    results = t2t_jax.train(
        config,
        args.workdir,
        data_dir=args.data_dir,
        init_from=args.init_from,
        profile=args.profile,
        on_data_ready=process.keep_heap_on_cpu,
    )
    if prints:
        _print(args, results, describe)


def run_prepare(args: Namespace) -> None:
    from t2t_jax.data.summary import describe

    _print(
        args,
        t2t_jax.prepare(_run_config(args), args.workdir, data_dir=args.data_dir, init_from=args.init_from),
        describe,
    )


def run_translate(args: Namespace) -> None:
    translator, options = _load(args), _search_options(args) | {"nbest": args.nbest}
    if (sampling := _given(args, "temperature", "top_k", "top_p", "seed")) or args.sample:
        options["sampling"] = t2t_jax.Sampling(**sampling)
    translator.search([], **options)  # refuses bad options before any input is awaited

    def convert(lines: list[str], first: int) -> list[str]:
        prefixes = [args.prefix] * len(lines) if args.prefix else None
        found = translator.search(lines, first_line=first, prefixes=prefixes, **options)
        if not args.jsonl and args.nbest == 1:
            return [best.text for best, *_ in found]
        records = (
            {"line": number, "source": line, "translation": nbest[0].text, "nbest": [h._asdict() for h in nbest]}
            for number, (line, nbest) in enumerate(zip(lines, found, strict=True), first)
        )
        return [json.dumps(record, ensure_ascii=False) for record in records]

    _each_batch(args, convert)


def run_parse(args: Namespace) -> None:
    translator, options = _load(args), _search_options(args)
    translator.parse([], **options)

    def convert(lines: list[str], first: int) -> list[str]:
        return [str(tree) if tree.children else "" for tree in translator.parse(lines, first_line=first, **options)]

    _each_batch(args, convert)


def _load_for_corpus(args: Namespace) -> "t2t_jax.Translator":
    translator = _load(args)
    translator.config = _with_data_flags(translator.config, args)
    return translator


def run_evaluate(args: Namespace) -> None:
    options = _search_options(args) | _given(args, "style", "confidence", "tokenize")
    _print(args, t2t_jax.evaluate(_load_for_corpus(args), args.test, **options), _describe_scores)


def run_score(args: Namespace) -> None:
    scores = t2t_jax.score_corpus(_load_for_corpus(args), args.corpus)
    _print(args, {"log_probs": scores}, lambda _: "\n".join(f"{score:.6f}" for score in scores))


def run_bleu(args: Namespace) -> None:
    rows = list(read_aligned([args.hypotheses, *args.references], args.encoding, args.corpus_format))
    columns = list(zip(*rows, strict=True)) or [()]
    options = _given(args, "style", "lang", "confidence", "tokenize")
    _print(args, t2t_jax.score_translations(*columns, **options), _describe_scores)


def run_evalb(args: Namespace) -> None:
    _print(
        args, t2t_jax.evalb(args.gold, args.test, **_given(args, "params", "encoding", "gold_tags")), _describe_scores
    )


def run_average(args: Namespace) -> None:
    files.empty_folder(args.output)
    t2t_jax.average(args.workdir, args.last).save(args.output)


def run_info(args: Namespace) -> None:
    from t2t_jax.tools.info import describe

    _print(args, t2t_jax.info(args.config, args.set), describe)


def run_plan(args: Namespace) -> None:
    from t2t_jax.tools.plan import describe

    _print(
        args, t2t_jax.plan(t2t_jax.load_config(args.config, args.set), args.tpu, gpu=args.gpu, hlo=args.hlo), describe
    )


def run_check(args: Namespace) -> int:
    from t2t_jax.tools.check import default_preset, describe

    prints = _connect(args)
    process.keep_heap_on_cpu()
    results = t2t_jax.check(t2t_jax.load_config(args.config or default_preset(), args.set), workdir=args.workdir)
    if prints:
        _print(args, results, describe)
    return 0 if results["ok"] else 1


def run_import(args: Namespace) -> None:
    files.empty_folder(args.output)
    t2t_jax.import_marian(args.source).save(args.output)


def run_export(args: Namespace) -> None:
    t2t_jax.load(args.model).export(args.output, args.format, quantization=args.quantization)


def run_attention(args: Namespace) -> None:
    maps = t2t_jax.attention_maps(t2t_jax.load(args.model), args.sentence, args.target)
    maps.save(args.output, kind=args.kind, layer=args.layer)


def run_sweep(args: Namespace) -> None:
    from t2t_jax.tools.report import summarize

    config, prints = _run_config(args), _connect(args)
    runs = t2t_jax.sweep_table3(
        config, args.workdir, rows=args.rows, data_dir=args.data_dir, on_data_ready=process.keep_heap_on_cpu
    )
    if prints:
        _print(args, list(map(summarize, runs)), lambda _: t2t_jax.report(runs))


def run_report(args: Namespace) -> None:
    print(t2t_jax.report(args.workdirs, args.output))
