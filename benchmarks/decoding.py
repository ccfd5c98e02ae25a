"""The decoding contestants, on the same weights in float32. As a program: how often their greedy text agrees."""

import argparse
import functools
import json
import os
import tempfile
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
from t2t_jax.decode.programs import Network, Search
from t2t_jax.devices import parallel

Round = Callable[[], dict[str, Any]]
Translate = Callable[[list[str]], list[str]]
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


def _in_float32(loaded: product.Translator) -> product.Translator:
    return product.Translator(loaded.config.replace({"model.dtype": "float32"}), loaded.vocabulary, loaded.params)


class Text(NamedTuple):
    """A model, and the test set that it translates in a race."""

    translator: product.Translator
    sources: list[str]
    references: list[str]


def _text(work: str, args: argparse.Namespace) -> Text:
    if work == "decode_text":
        sources, _, references, *_ = map(list, zip(*Prepared(Path(args.model) / "data").examples("test"), strict=True))
        return Text(_in_float32(product.load(args.model)), sources, references)
    test_set = "wmt14/full", args.langs
    files = args.newstest or [sacrebleu.get_source_file(*test_set), *sacrebleu.get_reference_files(*test_set)]
    sources, references = (list(read_lines(Path(file)))[:: args.every] for file in files)
    return Text(_in_float32(product.import_model(args.t5, langs=args.langs)), sources, references)


def _text_race(
    contestant: Callable[[product.Translator, int], Translate], work: str, args: argparse.Namespace
) -> Round:
    """Tokens are the references', so that every contestant is credited with the same work."""
    translator, sources, references = _text(work, args)
    translate, tokens = contestant(translator, 4), sum(map(len, translator.vocabulary.encode(references, "target")))
    bleu = functools.cache(lambda outputs: product.score_translations(outputs, references)["bleu"])
    return lambda: {"tokens": tokens, "bleu": bleu(tuple(translate(sources)))}


def _ctranslate2(translator: product.Translator, many_batches: bool, precision: str = "float32") -> tuple[Any, str]:
    """With many batches it is fastest when each core takes one, and otherwise when all share the one."""
    import ctranslate2 as peer

    translator.export(folder := tempfile.mkdtemp(), "ctranslate2")
    inter, intra = (os.cpu_count(), 1) if many_batches else (1, os.cpu_count())
    return peer.Translator(folder, "auto", compute_type=precision, inter_threads=inter, intra_threads=intra), folder


def _prefixed(translator: product.Translator, lines: list[str]) -> list[str]:
    """No peer adds T5's prefix itself."""
    return [f"{translator.vocabulary.source_prefix or ''} {line}".lstrip() for line in lines]


def ctranslate2_text(translator: product.Translator, beam_size: int, precision: str = "float32") -> Translate:
    peer, folder = _ctranslate2(translator, many_batches=True, precision=precision)
    spm = sentencepiece.SentencePieceProcessor(f"{folder}/source.spm")
    options = {"beam_size": beam_size, "max_batch_size": 64, "length_penalty": translator.config.decode.alpha}

    def translate(lines: list[str]) -> list[str]:
        results = peer.translate_batch(spm.encode(_prefixed(translator, lines), out_type=str), **options)
        return spm.decode([[piece for piece in result.hypotheses[0] if piece != "<unk>"] for result in results])

    return translate


def transformers_text(translator: product.Translator, beam_size: int) -> Translate:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    translator.export(folder := tempfile.mkdtemp(), "transformers")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, model = (AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder).to(device))
    options = {"num_beams": beam_size} | ({"length_penalty": translator.config.decode.alpha} if beam_size > 1 else {})

    def translate(lines: list[str]) -> list[str]:
        lines = _prefixed(translator, lines)
        order, outputs = sorted(range(len(lines)), key=lambda i: len(lines[i])), []
        for start in range(0, len(order), 32):
            inputs = tokenizer([lines[i] for i in order[start : start + 32]], padding=True, return_tensors="pt")
            ids = model.generate(**inputs.to(device), max_length=inputs.input_ids.shape[1] + 51, **options)
            outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [output for _, output in sorted(zip(order, outputs, strict=True))]

    return translate


def our_text(translator: product.Translator, beam_size: int, search: str = "fast") -> Translate:
    return functools.partial(translator.translate, beam_size=beam_size, search=search, split="long")


t2t_jax_exact = functools.partial(_text_race, functools.partial(our_text, search="exact"))
ctranslate2_int8 = functools.partial(_text_race, functools.partial(ctranslate2_text, precision="int8"))
transformers = functools.partial(_text_race, transformers_text)


def t2t_jax(work: str, args: argparse.Namespace) -> Round:
    if work != "decode_fixed":
        return _text_race(our_text, work, args)
    base = _base()
    network = Network(base.model, base.params, parallel.make_mesh(jax.local_devices()))
    search = Search(base.config.decode, eos_id=0, banned_ids=(0,))
    run = functools.partial(search_ids, network, search, [Request([*ids, 0]) for ids in FIXED])
    return lambda: {"tokens": sum(int(found.lengths[0]) for found in run())}


def ctranslate2(work: str, args: argparse.Namespace) -> Round:
    if work != "decode_fixed":
        return _text_race(ctranslate2_text, work, args)
    peer, sources = _ctranslate2(_base(), many_batches=False)[0], [list(map(str, ids)) for ids in FIXED]
    options = {"beam_size": 4, "min_decoding_length": 32, "max_decoding_length": 32}
    return lambda: {"tokens": sum(len(r.hypotheses[0]) for r in peer.translate_batch(sources, **options))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a work folder with a test set")
    model = parser.parse_args().model
    ours, examples = _in_float32(product.load(model)), Prepared(Path(model) / "data").examples("test")
    sources = [example.source for example in examples]
    expected = np.array(ours.translate(sources, beam_size=1, split="long"))
    for name, peer in (("CTranslate2", ctranslate2_text), ("transformers", transformers_text)):
        print(f"{name}: the same greedy text on {np.sum(expected == peer(ours, 1)(sources))} of {len(sources)} lines")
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
