"""What each command does: read its arguments, call the library, and print."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import t2t_jax
from t2t_jax.base import files
from t2t_jax.base.languages import covers_direction, same_language
from t2t_jax.cli import process
from t2t_jax.cli.output import print_figures, show
from t2t_jax.cli.streams import convert_document, convert_lines, input_format
from t2t_jax.corpus.reading import read_aligned

if TYPE_CHECKING:
    from t2t_jax.config import Config


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    """Those of these arguments that the user gave."""
    return {name: value for name in names if (value := getattr(args, name, None)) not in (None, [])}


def _reading_flags(args: Namespace) -> dict[str, Any]:
    flags = _given(args, "langs", "encoding", "header")
    flags |= {"format": args.corpus_format} if args.corpus_format else {}
    flags |= {"columns": [name.strip() for name in args.columns.split(",")]} if args.columns else {}
    return {f"data.{key}": value for key, value in flags.items()}


def _with_data_flags(config: "Config", args: Namespace) -> "Config":
    return config.replace(_reading_flags(args))


def _data_flags(args: Namespace, settings: dict[str, Any]) -> dict[str, Any]:
    """The flags of the data step, as settings. Their sets come before those that `settings` has."""
    flags = _reading_flags(args) | ({"data.train": args.train} if args.train else {})
    for split in ("valid", "test"):
        if given := getattr(args, split):
            first, *others = given
            tables = [{"files": each} for each in others] + list(settings.get(f"data.{split}_sets") or [])
            flags |= {f"data.{split}": first, f"data.{split}_sets": tables}
    return flags


def _run_config(args: Namespace) -> "Config":
    config = t2t_jax.load_config(args.config, args.set)
    return config.replace(_data_flags(args, config.flat()))


def _changes_to_stored_run(args: Namespace) -> dict[str, Any]:
    from t2t_jax.config import parse_overrides

    changes = parse_overrides(args.set)
    return changes | _data_flags(args, changes)


def _search_options(args: Namespace) -> Any:
    """The `SearchOptions` that the user gave. A flag has its option's name."""
    from t2t_jax.translate.plan import SearchOptions

    options = _given(args, *SearchOptions.__annotations__)
    options.pop("prefixes", None)  # The flag names a file, which is read along with the input.
    sampling = _given(args, *(field.name for field in dataclasses.fields(t2t_jax.Sampling)))
    if sampling or getattr(args, "sample", False):
        options["sampling"] = t2t_jax.Sampling(**sampling)
    return options


def _describe_scores(task: str) -> Callable[[Mapping[str, Any]], str]:
    from t2t_jax.tasks import TASKS

    return TASKS[task].describe


def _connect(args: Namespace) -> bool:
    """Whether this is the host that prints."""
    import jax

    hosts = _given(args, "device", "coordinator", "coordinator_port", "num_processes", "process_id")
    t2t_jax.connect(**hosts, timeout=args.startup_timeout)
    if jax.process_count() > 1:
        process.keep_stdout_for_results()
    return jax.process_index() == 0


def _load(args: Namespace) -> "t2t_jax.Translator":
    from t2t_jax.devices.cluster import use_device

    use_device(args.device)
    return t2t_jax.load(args.model, **_given(args, "ensemble", "precision"))


def run_train(args: Namespace) -> None:
    from t2t_jax.store.work_folder import WorkFolder
    from t2t_jax.training.length_penalty import describe_choice

    config = _changes_to_stored_run(args) if args.config is None else _run_config(args)

    def describe(results: dict[str, Any]) -> str:
        folder, lines = files.path(args.workdir), []
        if results["test"]:
            lines = [f"< {each.src}\n> {each.hyp}" for each in WorkFolder(folder).test_outputs()[:5]]
        for name, scores in results["test_sets"].items():
            lines += [f"{name}:"] if len(results["test_sets"]) > 1 else []
            lines.append(_describe_scores(results["config"]["data"]["task"])(scores))
            if overlap := results["test_in_training"][name]:
                lines.append(f"{overlap:,} of these sources also occur in training, which raises the score")
        if results["model_steps"] == [0]:
            lines.append("training did not improve on the starting model, so its weights are kept")
        if chosen := WorkFolder(folder).chosen_settings():
            lines.append(describe_choice(chosen))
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
        print_figures(args, results, describe)


def run_prepare(args: Namespace) -> None:
    from t2t_jax.data.summary import describe

    print_figures(
        args,
        t2t_jax.prepare(_run_config(args), args.workdir, data_dir=args.data_dir, init_from=args.init_from),
        describe,
    )


def run_translate(args: Namespace) -> None:
    format = input_format(args)
    if [args.input, args.prefixes, *(args.glossary or ())].count("-") > 1:
        raise t2t_jax.InputError("standard input can stand for only one of --input, --prefixes and --glossary")
    translator, options = _load(args), _search_options(args)
    translator.config = translator.config.replace({"data.encoding": args.encoding})  # for the glossary
    if format == "text":
        _translate_lines(args, translator, options)
        return
    options["fuzzy"] = not args.no_fuzzy
    convert_document(
        args, lambda text, name: t2t_jax.translate_document(translator, text, format, name=name, **options)
    )


def _translate_lines(args: Namespace, translator: "t2t_jax.Translator", options: Any) -> None:
    from t2t_jax.translate.plan import SearchPlan
    from t2t_jax.translate.translator import search_lines

    plan = SearchPlan.resolve(options, translator.config, translator.vocabulary, splits_by_default=True)

    def convert(lines: list[str], first: int, prefixes: list[str] | None) -> list[str]:
        prefixes = [args.prefix] * len(lines) if args.prefix else prefixes
        found = search_lines(translator, dataclasses.replace(plan, first_line=first, prefixes=prefixes), lines)
        if not (args.jsonl or args.details or args.nbest > 1):
            return [best.text for best, *_ in found]
        records = (
            {"line": number, "source": line, "translation": nbest[0].text, "nbest": [h._asdict() for h in nbest]}
            for number, (line, nbest) in enumerate(zip(lines, found, strict=True), first)
        )
        return [json.dumps(record, ensure_ascii=False) for record in records]

    convert_lines(args, convert, args.prefixes)


def run_parse(args: Namespace) -> None:
    translator, options = _load(args), _search_options(args)
    translator.parse([], **options)  # refuses a bad model or option before any input is awaited

    def convert(lines: list[str], first: int, _: list[str] | None) -> list[str]:
        return [str(tree) if tree.children else "" for tree in translator.parse(lines, first_line=first, **options)]

    convert_lines(args, convert)


def _load_for_corpus(args: Namespace) -> "t2t_jax.Translator":
    translator = _load(args)
    trained, translator.config = translator.config.data, _with_data_flags(translator.config, args)
    asked = translator.config.data
    if args.langs and args.to and asked.languages and not same_language(args.to, asked.languages[1]):
        raise t2t_jax.InputError(f"--langs {args.langs} and --to {args.to} name different target languages")
    is_bilingual = not translator.vocabulary.needs_target_tag
    if (
        is_bilingual
        and trained.languages
        and asked.languages
        and not covers_direction(trained.languages, asked.languages)
    ):
        raise t2t_jax.InputError(f"--langs is {asked.langs}, but the model translates {trained.langs}")
    return translator


def run_evaluate(args: Namespace) -> None:
    translator = _load_for_corpus(args)
    options = _search_options(args) | _given(args, "style", "confidence", "tokenize")
    scores = t2t_jax.evaluate(translator, args.test, **options)
    print_figures(args, scores, _describe_scores(translator.config.data.task))


def run_score(args: Namespace) -> None:
    scores = t2t_jax.score_corpus(_load_for_corpus(args), args.corpus, to=args.to)
    print_figures(args, {"log_probs": scores}, lambda _: "\n".join(f"{score:.6f}" for score in scores))


def run_bleu(args: Namespace) -> None:
    rows = list(read_aligned([args.hypotheses, *args.references], args.encoding, args.corpus_format))
    columns = list(zip(*rows, strict=True)) or [()]
    options = _given(args, "style", "lang", "confidence", "tokenize")
    print_figures(args, t2t_jax.score_translations(*columns, **options), _describe_scores("translation"))


def run_compare(args: Namespace) -> None:
    from t2t_jax.tasks.significance import describe

    names = [args.baseline, *args.systems]
    rows = list(read_aligned([args.reference, *names], args.encoding, args.corpus_format))
    reference, *systems = ([row[column] for row in rows] for column in range(1 + len(names)))
    options = _given(args, "style", "lang", "tokenize")
    print_figures(args, t2t_jax.compare(systems, reference, names=names, **options), describe)


def run_evalb(args: Namespace) -> None:
    scores = t2t_jax.evalb(args.gold, args.test, **_given(args, "params", "encoding", "gold_tags"))
    print_figures(args, scores, _describe_scores("parsing"))


def run_average(args: Namespace) -> None:
    files.empty_folder(args.output)
    t2t_jax.average(args.workdir, args.last).save(args.output)


def run_info(args: Namespace) -> None:
    from t2t_jax.tools.info import describe

    print_figures(args, t2t_jax.info(args.config, args.set), describe)


def run_plan(args: Namespace) -> None:
    from t2t_jax.tools.plan import describe

    config = t2t_jax.load_config(args.config, args.set)
    print_figures(args, t2t_jax.plan(config, args.tpu, gpu=args.gpu, init_from=args.init_from, hlo=args.hlo), describe)


def run_check(args: Namespace) -> int:
    from t2t_jax.tools.check import default_preset, describe

    prints = _connect(args)
    process.keep_heap_on_cpu()
    results = t2t_jax.check(t2t_jax.load_config(args.config or default_preset(), args.set), workdir=args.workdir)
    if prints:
        print_figures(args, results, describe)
    return 0 if results["ok"] else 1


def run_import(args: Namespace) -> None:
    files.empty_folder(args.output)
    options = _given(args, "langs", "source_prefix", "revision", "task")
    t2t_jax.import_model(args.source, **options).save(args.output)


def run_export(args: Namespace) -> None:
    t2t_jax.load(args.model).export(args.output, args.format, quantization=args.quantization)


def run_attention(args: Namespace) -> None:
    maps = t2t_jax.attention_maps(t2t_jax.load(args.model), args.sentence, args.target)
    heads = args.heads and [head for group in args.heads for head in group]
    maps.save(args.output, kind=args.kind, layer=args.layer, heads=heads, word=args.word, style=args.style)


def run_sweep(args: Namespace) -> None:
    from t2t_jax.config import parse_overrides
    from t2t_jax.tools.report.seeds import describe
    from t2t_jax.tools.variations import parse_variations

    if args.config == "table3":
        return _run_table3(args)
    if args.base or args.rows:
        raise t2t_jax.InputError("--base and --rows are for `sweep table3`")
    vary, fixed, config = parse_variations(args.vary), parse_overrides(args.set), t2t_jax.load_config(args.config)
    fixed |= _data_flags(args, config.flat() | fixed)
    if both := vary.keys() & fixed.keys():
        raise t2t_jax.InputError(f"{min(both)} is varied, but --set or another flag fixes it too")
    config = config.replace(fixed | {key: values[0] for key, values in vary.items()})  # --set alone may not be valid
    prints, options = _connect(args), _given(args, "seeds", "metric", "data_dir", "init_from")
    results = t2t_jax.sweep(config, args.workdir, vary, on_data_ready=process.keep_heap_on_cpu, **options)
    if prints:
        print_figures(args, results, describe)


def _run_table3(args: Namespace) -> None:
    from t2t_jax.tools.report import summarize

    if not args.base or args.vary or args.init_from or args.metric:
        raise t2t_jax.InputError("`sweep table3` needs --base, and takes no --vary, --init-from or --metric")
    args.config = args.base
    config, prints, options = _run_config(args), _connect(args), _given(args, "rows", "seeds", "data_dir")
    runs = t2t_jax.sweep_table3(config, args.workdir, on_data_ready=process.keep_heap_on_cpu, **options)
    if prints:
        print_figures(args, list(map(summarize, runs)), lambda _: t2t_jax.report(runs))


def run_report(args: Namespace) -> None:
    show(t2t_jax.report(args.workdirs, args.output, metric=args.metric, table=args.table))
