"""The decoding contestants, all on the same weights. As a program: how often their greedy text agrees."""

import argparse
import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import sacrebleu
import sentencepiece

import t2t_jax as product
from t2t_jax.base.lines import read_lines
from t2t_jax.data.marian_vocab import MarianVocabulary
from t2t_jax.data.prepared import Prepared
from t2t_jax.decode.batching import Request, search_ids
from t2t_jax.decode.programs import Search
from t2t_jax.devices.hardware import usable_cores

Round = Callable[[], dict[str, Any]]
Translate = Callable[[list[str]], list[str]]
CPU_BATCH_SIZES, GPU_BATCH_SIZES = (16, 32, 64), (256, 1024, 4096)
SAMPLED_FROM = 10  # the likeliest tokens
FIXED = np.random.default_rng(0).integers(3, 37_000, (32, 31)).tolist()  # and the end token


def _base() -> product.Translator:
    """The paper's base model with random weights."""
    config = product.load_config("base_ende", ["model.dtype=float32", "decode.max_extra_length=0"])
    spm = product.train_vocabulary(["a b"], 262).files["vocab.model"]
    pieces = {piece: i for i, piece in enumerate(["</s>", "<unk>", "<pad>", *map(str, range(3, 37_000))])}
    params = jax.jit(product.init_params, static_argnums=0)(
        product.Transformer(config.model, 37_000), jax.random.key(0)
    )
    return product.Translator(config, MarianVocabulary(spm, spm, json.dumps(pieces).encode()), params)


def in_precision(precision: Any, loaded: product.Translator) -> product.Translator:
    return product.Translator(loaded.config, loaded.vocabulary, loaded.params, precision=precision)


class Text(NamedTuple):
    """A model, and the test set that it translates in a race."""

    translator: product.Translator
    sources: list[str]
    references: list[str]


def newstest_files(args: argparse.Namespace) -> list[str]:
    """The sources and the references."""
    test_set = "wmt14/full", args.langs
    return args.newstest or [sacrebleu.get_source_file(*test_set), *sacrebleu.get_reference_files(*test_set)]


def _text(work: str, args: argparse.Namespace) -> Text:
    if work == "decode_text":
        sources, _, references, *_ = map(list, zip(*Prepared(Path(args.model) / "data").examples("test"), strict=True))
        return Text(product.load(args.model), sources, references)
    files, on_gpu = newstest_files(args), work == "gpu_decode"
    sources, references = (list(read_lines(Path(file)))[:: args.every or (1 if on_gpu else 10)] for file in files)
    if on_gpu and args.gpu_model:
        return Text(product.load(args.gpu_model), sources, references)
    return Text(product.import_model(args.t5, langs=args.langs), sources, references)


def _round(text: Text, translate: Translate, **figures: Any) -> Round:
    """Tokens are the references', so that every contestant is credited with the same work."""
    figures["tokens"] = sum(map(len, text.translator.vocabulary.encode(text.references, "target")))
    bleu = functools.cache(lambda outputs: product.score_translations(outputs, text.references)["bleu"])

    def run() -> dict[str, Any]:
        outputs = translate(text.sources)
        return figures | ({"bleu": bleu(tuple(outputs))} if outputs else {})

    return run


def ctranslate2_model(
    translator: product.Translator, many_batches: bool, precision: str = "float32"
) -> tuple[Any, str]:
    """With many batches it is fastest when each core takes one, and otherwise when all share the one."""
    import ctranslate2 as peer

    translator.export(folder := tempfile.mkdtemp(), "ctranslate2")
    on_gpu = peer.get_cuda_device_count() > 0
    inter, intra = (usable_cores(), 1) if many_batches and not on_gpu else (1, usable_cores())
    return peer.Translator(folder, "auto", compute_type=precision, inter_threads=inter, intra_threads=intra), folder


def _prefixed(translator: product.Translator, lines: list[str]) -> list[str]:
    """No peer adds T5's prefix itself."""
    return [f"{translator.vocabulary.source_prefix or ''} {line}".lstrip() for line in lines]


def ctranslate2_text(text: Text, work: str, beam_size: int = 4, precision: str = "float32") -> Callable[..., list[str]]:
    translator = text.translator
    peer, folder = ctranslate2_model(translator, many_batches=True, precision=precision)
    spm = sentencepiece.SentencePieceProcessor(f"{folder}/source.spm")
    options = {"beam_size": beam_size, "length_penalty": translator.config.decode.alpha}
    if work == "sample_t5":
        options = {"beam_size": 1, "sampling_topk": SAMPLED_FROM}

    def translate(lines: list[str], batch_size: int = 64) -> list[str]:
        sources = spm.encode(_prefixed(translator, lines), out_type=str)
        if work == "score_t5":
            peer.score_batch(
                sources, spm.encode(text.references[: len(lines)], out_type=str), max_batch_size=batch_size
            )
            return []
        results = peer.translate_batch(sources, max_batch_size=batch_size, **options)
        return spm.decode([[piece for piece in result.hypotheses[0] if piece != "<unk>"] for result in results])

    return translate


def transformers_text(text: Text, work: str, beam_size: int = 4) -> Translate:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    translator = text.translator
    translator.export(folder := tempfile.mkdtemp(), "transformers")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, model = (AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder).to(device))
    options = {"num_beams": beam_size} | ({"length_penalty": translator.config.decode.alpha} if beam_size > 1 else {})
    if work == "sample_t5":
        options = {"num_beams": 1, "do_sample": True, "top_k": SAMPLED_FROM}
    batch_size = 256 if device == "cuda" else 32

    def translate(lines: list[str]) -> list[str]:
        lines = _prefixed(translator, lines)
        order, outputs = sorted(range(len(lines)), key=lambda i: len(lines[i])), []
        for start in range(0, len(order), batch_size):
            inputs = tokenizer([lines[i] for i in order[start : start + batch_size]], padding=True, return_tensors="pt")
            ids = model.generate(**inputs.to(device), max_length=inputs.input_ids.shape[1] + 51, **options)
            outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [output for _, output in sorted(zip(order, outputs, strict=True))]

    return translate


def transformers(work: str, args: argparse.Namespace) -> Round:
    text = _text(work, args)
    return _round(text, transformers_text(text, work))


def t2t_jax(work: str, args: argparse.Namespace, search: str = "fast", precision: str | None = None) -> Round:
    if work == "decode_fixed":
        base = _base()
        fixed = Search(base.config.decode, eos_id=0, banned_ids=(0,))
        run = functools.partial(search_ids, base._network(fixed), fixed, [Request([*ids, 0]) for ids in FIXED])
        return lambda: {"tokens": sum(int(found.lengths[0]) for _, found in run())}
    text = _text(work, args)
    translator = in_precision(precision, text.translator)

    def score(lines: list[str]) -> list[str]:
        translator.score(lines, text.references)
        return []

    options: Any = {"beam_size": 4, "search": search}
    if work == "sample_t5":
        options = {"sampling": product.Sampling(top_k=SAMPLED_FROM)}
    return _round(
        text, score if work == "score_t5" else functools.partial(translator.translate, split="long", **options)
    )


def ctranslate2(work: str, args: argparse.Namespace, precision: str = "float32") -> Round:
    """It gets the batch size at which it does the whole text fastest."""
    if work == "decode_fixed":
        return _ctranslate2_fixed()
    text = _text(work, args)
    translate = ctranslate2_text(text, work, precision=precision)

    def seconds(batch_size: int) -> float:
        start = time.perf_counter()
        translate(text.sources, batch_size)
        return time.perf_counter() - start

    sizes = args.batch_sizes or (GPU_BATCH_SIZES if work == "gpu_decode" else CPU_BATCH_SIZES)
    best = min(sizes, key=seconds) if len(sizes) > 1 else sizes[0]
    return _round(text, functools.partial(translate, batch_size=best), batch_size=best)


t2t_jax_exact = functools.partial(t2t_jax, search="exact")
t2t_jax_float32 = functools.partial(t2t_jax, precision="float32")
t2t_jax_int8 = functools.partial(t2t_jax, precision="int8")
ctranslate2_float16 = functools.partial(ctranslate2, precision="float16")
ctranslate2_int8 = functools.partial(ctranslate2, precision="int8")


def _ctranslate2_fixed() -> Round:
    peer, sources = ctranslate2_model(_base(), many_batches=False)[0], [list(map(str, ids)) for ids in FIXED]
    options = {"beam_size": 4, "min_decoding_length": 32, "max_decoding_length": 32}
    return lambda: {"tokens": sum(len(r.hypotheses[0]) for r in peer.translate_batch(sources, **options))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a work folder with a test set")
    model = parser.parse_args().model
    ours, examples = in_precision("float32", product.load(model)), Prepared(Path(model) / "data").examples("test")
    sources = [example.source for example in examples]
    expected = np.array(ours.translate(sources, beam_size=1, split="long"))
    for name, peer in (("CTranslate2", ctranslate2_text), ("transformers", transformers_text)):
        outputs = peer(Text(ours, sources, []), "decode_text", beam_size=1)(sources)
        print(f"{name}: the same greedy text on {np.sum(expected == outputs)} of {len(sources)} lines")
    with tempfile.TemporaryDirectory() as folder:
        ours.export(folder, "transformers")
        back = product.import_model(folder)
    batch = [product.pad(ours.vocabulary.encode([example[side] for example in examples[:100]])) for side in (0, 1)]
    before, after = (
        jax.jit(t.model.apply)({"params": t.params}, *batch)[..., : len(ours.vocabulary)] for t in (ours, back)
    )
    print(f"export then import: logits differ by at most {np.abs(before - after).max():.1e}")


if __name__ == "__main__":
    main()
