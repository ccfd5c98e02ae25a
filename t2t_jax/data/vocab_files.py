"""Opens a stored vocabulary, whose form is known by the names of its files."""

from collections.abc import Mapping
from pathlib import Path

from t2t_jax.base import files
from t2t_jax.data.bart_vocab import BartVocabulary, FairseqVocabulary
from t2t_jax.data.marian_vocab import MarianVocabulary
from t2t_jax.data.t5_vocab import T5Vocabulary
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.data.word_vocab import WordVocabulary

IMPORTED = (MarianVocabulary, T5Vocabulary, BartVocabulary, FairseqVocabulary)


def load_vocabulary(folder: Path, digests: Mapping[str, str]) -> Vocabulary:
    """The vocabulary in `folder`, checked against the hashes that were recorded for its files."""
    kind = next((kind for kind in (WordVocabulary, *IMPORTED) if kind.FILES[-1] in digests), Vocabulary)
    return kind(*(files.read(folder / name, digests.get(name)) for name in kind.FILES))
