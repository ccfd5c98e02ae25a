import re

import numpy as np
import pytest

import t2t_jax
from t2t_jax import Hypotheses, InputError, Translator
from t2t_jax.decode import batching, scoring
from t2t_jax.decode.scoring import Details
from t2t_jax.search.search import WILDCARD
from tests.support import SMALL, small_model


@pytest.fixture
def scripted(request, monkeypatch):
    """Makes a translator whose search is a function of the source text, and a list of the sources that it sees.

    A target word attends to the source words that it equals or that `dictionary` gives it for, in any case. Without
    one, the model records no attention, as a custom one may not.

    What the function writes follows a prefix. With a dictionary, the prefix takes the place of as many of its words.
    """

    def make(function, vocabulary=None, limit=None, dictionary=None, settings=None):
        vocabulary, seen = vocabulary or request.getfixturevalue("translator").vocabulary, []

        def search_one(request, search):
            seen.append(vocabulary.decode(request.ids))
            [ids] = vocabulary.encode([function(seen[-1])])
            prefix = list(request.prefix or [])
            if WILDCARD in prefix:  # It keeps the word that it had there.
                at, words = prefix.index(WILDCARD), function(seen[-1]).split() or ["a"]
                prefix[at] = vocabulary.encode([words[len(vocabulary.decode(prefix[:at]).split()) % len(words)]])[0][0]
            if dictionary and prefix:
                words = re.findall(r"\s*\w+|\s*\W", function(seen[-1]))
                rest = "".join(words[len(re.findall(r"\w+|[^\w\s]", vocabulary.decode(prefix))) :])
                [ids], [start] = vocabulary.encode([f"a{rest}"]), vocabulary.encode(["a"])
                ids = ids[len(start) - 1 :]
            room = len(request.ids) + search.decode.max_extra_length
            ids = np.array([[*prefix, *ids[:room]][:limit]])
            return Hypotheses(ids, np.array([ids.size]), np.array([-1.0]), np.array([-1.0]))

        def words_of_tokens(ids):
            numbers = np.cumsum([vocabulary.pieces[token].startswith("▁") for token in ids])
            words = {n: vocabulary.decode(np.array(ids)[numbers == n]).strip(".,").lower() for n in set(numbers)}
            return [words[number] for number in numbers]

        def details(network, sources, targets):
            if dictionary is None:
                raise InputError("word alignments need cross attention")
            meanings = {source.lower(): target.lower() for source, target in dictionary.items()}
            for source, target in zip(sources, targets, strict=True):
                translated = np.array([meanings.get(word, word) for word in words_of_tokens(source)])
                weights = (np.array(words_of_tokens(target))[:, None] == translated) + 1e-3
                yield Details(np.zeros(len(target)), weights / weights.sum(axis=1, keepdims=True))

        def search_ids(network, search, requests):
            return enumerate([search_one(each, search) for each in requests])

        monkeypatch.setattr(batching, "search_ids", search_ids)
        monkeypatch.setattr(scoring, "details", lambda *arguments: list(details(*arguments)))
        monkeypatch.setattr(scoring, "attention", lambda *arguments: [each.attention for each in details(*arguments)])
        config = t2t_jax.Config(model=SMALL, data={"max_length": 64, "langs": "en-de"}).replace(settings or {})
        return Translator(config, vocabulary, small_model(len(vocabulary))[1]), seen

    return make
