"""An export's model card. Users' text, such as a prefix, appears only as a one-line Python string in the example."""

import json

from t2t_jax.base.languages import language_code
from t2t_jax.convert.exporting import least_length_ratio, longest_output, power_alpha, search_differences
from t2t_jax.data.bart_vocab import FairseqVocabulary
from t2t_jax.data.t5_vocab import T5Vocabulary
from t2t_jax.data.tags import find_target_tag, target_languages, target_tag
from t2t_jax.data.vocab_files import IMPORTED
from t2t_jax.store.model_folder import Trained

FILE = "README.md"
_SENTENCE = "A man is riding a bike."

_CARD = """\
---
library_name: {library}
language: {languages}
---

# A Transformer for {task}

An encoder-decoder of {config.num_layers} + {config.decoder_layers} layers and width {config.d_model}, exported by \
t2t-jax.{origin}

## Usage

Run this in the model's folder. Give the model one sentence or input at a time, in Unicode's NFC.

```python
{example}
```

The search differs from that of t2t-jax in these ways:

- An output may have up to {max_tokens} tokens, whatever the length of its source.
{differences}"""
_IMPORTED = " It comes from an imported checkpoint, whose authors made the weights, and whose licence applies."

_TRANSFORMERS = """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForSeq2SeqLM.from_pretrained(".")
prefix = {prefix!r}  # what every sentence must start with


def {function}(sentences):
    inputs = tokenizer([prefix + sentence for sentence in sentences], padding=True, return_tensors="pt")
    return tokenizer.batch_decode(model.generate(**inputs{options}{least_length}), skip_special_tokens=True)
"""

_CTRANSLATE2 = """\
import ctranslate2
import sentencepiece

translator = ctranslate2.Translator(".")
source = sentencepiece.SentencePieceProcessor("source.spm")
target = sentencepiece.SentencePieceProcessor("target.spm")
prefix = {prefix!r}  # the pieces that every sentence must start with


def {function}(sentences):
    inputs = [prefix + pieces for pieces in source.encode(sentences, out_type=str)]
    results = translator.translate_batch(
        inputs, beam_size={beam_size}, length_penalty={alpha}, max_decoding_length={max_tokens}{options}{least_length}
    )
    return [target.decode([piece for piece in result.hypotheses[0] if piece != {unknown!r}]) for result in results]
"""

_CTRANSLATE2_BART = """\
import ctranslate2
from transformers import AutoTokenizer

translator = ctranslate2.Translator(".")
tokenizer = AutoTokenizer.from_pretrained(".")
prefix = {prefix!r}  # what every sentence must start with
first_token = {first_token!r}  # of every output


def {function}(sentences):
    inputs = [tokenizer.convert_ids_to_tokens(tokenizer.encode(prefix + sentence)) for sentence in sentences]
    results = translator.translate_batch(
        inputs,
        [[first_token]] * len(inputs),
        beam_size={beam_size}, length_penalty={alpha}, max_decoding_length={max_tokens}{options}{least_length}
    )
    outputs = [tokenizer.convert_tokens_to_ids(result.hypotheses[0][1:]) for result in results]
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)
"""

_ONE_BY_ONE = """

def translate(sentences):
    # The least length of an output follows from its own source.
    return [translate_batch([sentence])[0] for sentence in sentences]
"""


def for_transformers(trained: Trained) -> str:
    vocabulary, tag = trained.vocabulary, _usual_tag(trained)
    prefix = vocabulary.with_prefix(tag) if isinstance(vocabulary, T5Vocabulary) else tag
    options = ""
    if isinstance(vocabulary, FairseqVocabulary):  # Its tokenizer knows the source's language.
        prefix, options = "", f", forced_bos_token_id=tokenizer.convert_tokens_to_ids({_first_token(trained)!r})"
    least_length = ", min_new_tokens=int({ratio} * (inputs.input_ids.shape[1] - 1))"
    example = _example(trained, _TRANSFORMERS, least_length, prefix=f"{prefix.strip()} ".lstrip(), options=options)
    return _card(trained, "transformers", example)


def for_ctranslate2(trained: Trained) -> str:
    vocabulary, decode, tag = trained.vocabulary, trained.config.decode, _usual_tag(trained)
    options = f", no_repeat_ngram_size={decode.no_repeat_ngram}" if decode.no_repeat_ngram else ""
    fewest = max(1 + vocabulary.forced_length, decode.min_length - 1)  # before the end token
    least_length = f", min_decoding_length=max({fewest}, int({{ratio}} * len(inputs[0])))"
    if fewest > 1 and not least_length_ratio(decode):
        options += f", min_decoding_length={fewest}"
    fields: dict[str, object]
    if vocabulary.forced_length:
        prefix = "" if isinstance(vocabulary, FairseqVocabulary) else f"{tag} ".lstrip()
        template, fields = _CTRANSLATE2_BART, {"prefix": prefix, "first_token": _first_token(trained)}
    else:
        [[*ids, _]] = vocabulary.encode([tag])
        pieces, unknown = [vocabulary.pieces[token] for token in ids], vocabulary.pieces[vocabulary.unk_id]
        template, fields = _CTRANSLATE2, {"prefix": pieces, "unknown": unknown}
    return _card(trained, "ctranslate2", _example(trained, template, least_length, options=options, **fields))


def _first_token(trained: Trained) -> str:
    """The one that is forced in the BART family."""
    [[first, _]] = trained.vocabulary.encode_targets([""], [_usual_tag(trained)])
    return trained.vocabulary.pieces[first]


def _example(trained: Trained, template: str, least_length: str, **fields: object) -> str:
    """`least_length` is the library's argument for `decode.min_length_ratio`, which holds for a whole batch."""
    decode = trained.config.decode
    ratio = least_length_ratio(decode)
    fields |= {"beam_size": decode.beam_size, "alpha": power_alpha(decode)}
    fields["max_tokens"] = longest_output(trained.config) - (
        2 if decode.max_length else 0
    )  # less the start and the end
    if ratio:
        program = template.format(function="translate_batch", least_length=least_length.format(ratio=ratio), **fields)
        program += _ONE_BY_ONE
    else:
        program = template.format(function="translate", least_length="", **fields)
    return f"{program}\n\nprint(translate([{_SENTENCE!r}]))"


def _usual_tag(trained: Trained) -> str:
    """For a multilingual model, the tag of its usual target, or else of its first."""
    tags, languages = trained.vocabulary.tags, trained.config.data.languages
    if not (offered := target_languages(tags)):
        return ""
    return (find_target_tag(languages[1], tags) if languages else None) or target_tag(offered[0])


def _card(trained: Trained, library: str, example: str) -> str:
    data, vocabulary = trained.config.data, trained.vocabulary
    languages = dict.fromkeys(map(language_code, [*(data.languages or ()), *target_languages(vocabulary.tags)]))
    return _CARD.format(
        library=library,
        languages=json.dumps([code for code in languages if code.isalpha()]),
        task=f"{data.task}, `{data.langs}`" if data.langs else data.task,
        config=trained.config.model,
        origin=_IMPORTED if isinstance(vocabulary, IMPORTED) else "",
        example=example,
        max_tokens=longest_output(trained.config),
        differences="".join(f"- {each}.\n" for each in search_differences(trained.config.decode)),
    )
