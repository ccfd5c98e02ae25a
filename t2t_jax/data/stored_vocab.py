"""Opens the vocabulary of a stored folder, whatever its kind."""

from collections.abc import Mapping
from pathlib import Path

from t2t_jax import files
from t2t_jax.data.vocab import MarianVocabulary, Vocabulary
from t2t_jax.data.word_vocab import WordVocabulary


def load_vocabulary(folder: Path, digests: Mapping[str, str]) -> Vocabulary:
    """The vocabulary in `folder`, checked against the hashes that were recorded for its files."""
    kind: type[Vocabulary] = Vocabulary
    if "words.json" in digests:
        kind = WordVocabulary
    elif "vocab.json" in digests:
        kind = MarianVocabulary
    return kind(*(files.read(folder / name, digests.get(name)) for name in kind.FILES))
