"""How closely an imported checkpoint agrees with transformers, each with its own tokeniser, in float32.

python -m benchmarks.agreement google-t5/t5-small newstest2013.en newstest2013.de
python -m benchmarks.agreement facebook/bart-large-cnn newstest2013.en newstest2013.de --task text \\
    --pairs 100 --lines 10
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import t2t_jax
from benchmarks.summaries import passages
from t2t_jax.base.clean import clean

TOLERANCE, SAME_SHARE = 1e-3, 0.99
BATCH = 20
SAME_SUMMARIES = 0.9


class Peer:
    """The checkpoint in transformers, with its own settings for the search."""

    def __init__(self, source: str, prefix: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32)
        self.prefix = prefix

    def inputs(self, sources: Sequence[str], targets: Sequence[str] | None = None) -> Any:
        texts = [f"{self.prefix} {source}".lstrip() for source in sources]
        return self.tokenizer(texts, text_target=targets, padding=True, return_tensors="pt")

    @torch.no_grad()
    def log_probs(self, sources: Sequence[str], targets: Sequence[str]) -> np.ndarray:
        """Of all the targets' tokens, one sentence after another."""
        inputs = self.inputs(sources, targets)
        labels = inputs["labels"]
        log_probs = self.model(**inputs).logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        return log_probs[labels != self.tokenizer.pad_token_id].numpy()

    def greedy(self, sources: Sequence[str], max_extra_length: int) -> Iterator[list[int]]:
        inputs = self.inputs(sources)
        limits = (inputs["attention_mask"].sum(axis=1) + max_extra_length).tolist()
        outputs = self.model.generate(**inputs, num_beams=1, do_sample=False, max_new_tokens=max(limits))
        for (_, *ids), limit in zip(outputs.tolist(), limits, strict=True):
            end = self.tokenizer.eos_token_id
            yield (ids[: ids.index(end) + 1] if end in ids else ids)[:limit]

    def summaries(self, passages: Sequence[str]) -> list[str]:
        outputs = self.model.generate(**self.inputs(passages), num_beams=1, do_sample=False)
        return self.tokenizer.batch_decode(outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def choose(pairs: list[tuple[str, str]], count: int) -> list[tuple[str, str]]:
    """The longest for a tenth of them, and the others spread evenly over the rest of the file. Longest first."""
    order = sorted(range(len(pairs)), key=lambda index: -len(pairs[index][0]))
    longest, rest = order[: count // 10], sorted(order[count // 10 :])
    spread = [rest[place] for place in np.linspace(0, len(rest) - 1, count - len(longest), dtype=int)]
    chosen = {*longest, *spread}
    return [pairs[index] for index in order if index in chosen]


def batches(pairs: list[tuple[str, str]]) -> Iterator[list[list[str]]]:
    for start in range(0, len(pairs), BATCH):
        yield [list(side) for side in zip(*pairs[start : start + BATCH], strict=True)]


def compare_scores(ours: t2t_jax.Translator, peer: Peer, pairs: list[tuple[str, str]]) -> dict[str, Any]:
    @jax.jit
    def log_probs(params: Any, source: t2t_jax.Tokens, target: t2t_jax.Tokens) -> jax.Array:
        logits = ours.model.apply({"params": params}, source, target)
        return jax.numpy.take_along_axis(jax.nn.log_softmax(logits), target.ids[..., None], axis=-1)[..., 0]

    differences = []
    for sources, targets in batches(pairs):
        sides = ours.vocabulary.encode(sources, "source"), ours.vocabulary.encode(targets, "target")
        width = 1 << max(len(ids) for side in sides for ids in side).bit_length()  # few shapes to compile for
        source, target = (t2t_jax.pad(side, max(width, 64)) for side in sides)
        found = np.asarray(log_probs(ours.params, source, target))[target.segments > 0]
        differences += np.abs(found - peer.log_probs(sources, targets)).tolist()
    return {"pairs": len(pairs), "tokens": len(differences), "largest_difference": max(differences)}


def compare_greedy(ours: t2t_jax.Translator, peer: Peer, pairs: list[tuple[str, str]]) -> dict[str, Any]:
    sources, extra = [source for source, _ in pairs], ours.config.decode.max_extra_length
    found = [best for [best] in ours.search(sources, beam_size=1)]
    theirs = [ids for batch, _ in batches(pairs) for ids in peer.greedy(batch, extra)]
    texts = peer.tokenizer.batch_decode(theirs, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    for best, ids, text in zip(found, theirs, texts, strict=True):
        if best.ids != ids or best.text.split() != text.split():
            print(f"ours:   {best.text}\ntheirs: {text}", file=sys.stderr)
    return {
        "lines": len(sources),
        "longest_source": max(map(len, ours.vocabulary.encode(sources))),
        "same_ids": sum(best.ids == ids for best, ids in zip(found, theirs, strict=True)),
        # transformers leaves an unknown token out, where we copy the source's characters.
        "same_text": sum(best.text.split() == text.split() for best, text in zip(found, texts, strict=True)),
        "with_unknown": sum(ours.vocabulary.unk_id in ids for ids in theirs),
    }


def compare_summaries(ours: t2t_jax.Translator, peer: Peer, sources: list[str]) -> dict[str, Any]:
    found, theirs = ours.translate(sources, beam_size=1), peer.summaries(sources)
    for text, their_text in zip(found, theirs, strict=True):
        print(f"ours:   {text}\ntheirs: {their_text}", file=sys.stderr)
    return {
        "passages": len(sources),
        "fewest_words": min(len(source.split()) for source in sources),
        "same_text": sum(text.split() == their_text.split() for text, their_text in zip(found, theirs, strict=True)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder or a Hugging Face name")
    parser.add_argument("files", nargs=2, type=Path, help="aligned sources and references")
    parser.add_argument("--langs", default="en-de")
    parser.add_argument("--task", choices=["translation", "text"], default="translation", help="text summarises")
    parser.add_argument("--pairs", type=int, default=200, help="how many to score")
    parser.add_argument("--lines", type=int, default=500, help="how many to translate, or passages to summarise")
    args = parser.parse_args()
    pairs = list(zip(*(file.read_text("utf-8").removesuffix("\n").split("\n") for file in args.files), strict=True))
    pairs = [(clean(source), clean(target)) for source, target in pairs]  # BART's tokenizer would keep no-break spaces
    imported = t2t_jax.import_model(args.checkpoint, langs=None if args.task == "text" else args.langs, task=args.task)
    ours = t2t_jax.Translator(imported.config.replace({"model.dtype": "float32"}), imported.vocabulary, imported.params)
    peer = Peer(args.checkpoint, ours.vocabulary.source_prefix)
    scores = compare_scores(ours, peer, choose(pairs, args.pairs))
    if not args.lines:
        greedy, agrees = {}, True
    elif args.task == "text":
        greedy = compare_summaries(ours, peer, list(passages([source for source, _ in pairs], args.lines)))
        agrees = greedy["same_text"] >= SAME_SUMMARIES * args.lines
    else:
        greedy = compare_greedy(ours, peer, choose(pairs, args.lines))
        agrees = greedy["same_ids"] >= SAME_SHARE * args.lines
    print(json.dumps(scores | greedy))
    return int(scores["largest_difference"] > TOLERANCE or not agrees)


if __name__ == "__main__":
    sys.exit(main())
