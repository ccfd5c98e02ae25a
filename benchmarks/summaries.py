"""The contestants for long inputs: BART summarises passages of news, with its own generation settings."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tokenizers

import t2t_jax as product
from benchmarks.decoding import Round, ctranslate2_model, in_precision, newstest_files
from t2t_jax.base.lines import read_lines

PASSAGE_WORDS = 400
PASSAGES = 8


def passages(lines: Sequence[str], count: int) -> Iterator[str]:
    """Runs of consecutive lines, spread evenly over the file."""
    for start in np.linspace(0, len(lines), count, endpoint=False, dtype=int):
        words = np.cumsum([len(line.split()) for line in lines[start:]])
        yield " ".join(" ".join(lines[start : start + 1 + words.searchsorted(PASSAGE_WORDS)]).split())


def _round(args: argparse.Namespace, bart: product.Translator, summarise: Callable[[list[str]], list[str]]) -> Round:
    """Each contestant is credited with the tokens that it writes."""
    sources = list(passages(list(read_lines(Path(newstest_files(args)[0]))), PASSAGES))
    vocabulary = bart.vocabulary
    return lambda: {"tokens": sum(map(len, vocabulary.encode(summarise(sources), "target")))}


def t2t_jax(work: str, args: argparse.Namespace, precision: str | None = None) -> Round:
    bart = in_precision(precision, product.import_model(args.bart))
    return _round(args, bart, bart.translate)


def ctranslate2(work: str, args: argparse.Namespace, precision: str = "float32") -> Round:
    bart = product.import_model(args.bart)
    peer, folder = ctranslate2_model(bart, many_batches=False, precision=precision)
    tokenizer, decode = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"), bart.config.decode

    def summarise(sources: list[str]) -> list[str]:
        results = peer.translate_batch(
            [each.tokens for each in tokenizer.encode_batch(sources)],
            target_prefix=[["<s>"]] * len(sources),
            beam_size=decode.beam_size,
            length_penalty=decode.alpha,
            min_decoding_length=decode.min_length,
            max_decoding_length=decode.max_length,
            no_repeat_ngram_size=decode.no_repeat_ngram,
        )
        return [tokenizer.decode(list(map(tokenizer.token_to_id, result.hypotheses[0]))) for result in results]

    return _round(args, bart, summarise)


def transformers(work: str, args: argparse.Namespace) -> Round:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(args.bart), AutoModelForSeq2SeqLM.from_pretrained(args.bart)

    def summarise(sources: list[str]) -> list[str]:
        ids = model.generate(**tokenizer(sources, padding=True, return_tensors="pt"))
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return _round(args, product.import_model(args.bart), summarise)


t2t_jax_int8 = functools.partial(t2t_jax, precision="int8")
ctranslate2_int8 = functools.partial(ctranslate2, precision="int8")
