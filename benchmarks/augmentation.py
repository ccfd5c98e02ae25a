"""Measures what `train.augment` is for, on Multi30k, with any model from English to German.

Numbers and names that the training text lacks are put into real captions, and count as kept if the translation has
them as a whole word. So do terms, whose wanted translations are German words that the training text lacks.
"""

import argparse
import gzip
import json
import random
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import t2t_jax
from t2t_jax.data.terms import annotate

SPLITS = {"valid": "val", "test": "test_2016_flickr"}
CASES = 200  # of each kind
TYPO_RATE = 0.15
NAMES = """
    Abernathy Aisha Alejandro Anastasia Bartholomew Beatriz Bjorn Callum Chidi Dagmar Deepak Dmitri Eleanor Esteban
    Fatima Fitzgerald Giovanni Gwendolyn Hamid Hiroshi Ingrid Isabella Jamal Joaquin Kavita Kowalski Leopold Lindqvist
    Magdalena Mbeki Nadia Nguyen Oksana Olumide Penelope Priya Quentin Rashid Rosalind Siobhan Sven Takumi Thaddeus
    Ulrike Valentina Vikram Wanjiru Winston Xavier Yasmin Yevgeny Zainab Zoltan Oliver Emma Lucas Sophie Hannah Peter
"""
GLOSSARY = {
    "dog": "Vierbeiner",
    "shirt": "Leibchen",
    "street": "Chaussee",
    "ball": "Spielgerät",
    "hat": "Zweispitz",
    "building": "Prachtbau",
    "bike": "Drahtesel",
    "water": "Kühlwasser",
    "table": "Esstischchen",
    "jacket": "Joppe",
}
COUNT = re.compile(r"^(Two|Three|Four|Five|Six|Several|Many)\b")
PERSON = re.compile(r"^An? (young |little |older )?(man|woman|boy|girl)\b")


class Case(NamedTuple):
    source: str
    wanted: str


def read(folder: Path, name: str) -> list[str]:
    return gzip.decompress((folder / f"{name}.gz").read_bytes()).decode().splitlines()


def with_numbers(lines: Sequence[str], seen: set[str], rng: random.Random) -> list[Case]:
    """Of two to five digits: half as the count that starts a caption, and half as a person's number."""
    cases = []
    for pattern, form in ((COUNT, "{}"), (PERSON, r"\g<0> with the number {}")):
        for line in list(filter(pattern.match, lines))[: CASES // 2]:
            while (number := str(int(10 ** rng.uniform(1, 5)))) in seen:
                pass
            cases.append(Case(pattern.sub(form.format(number), line), number))
    return cases


def with_names(lines: Sequence[str], seen: set[str], rng: random.Random) -> list[Case]:
    """By turns in place of the person, after "named", and as a companion at the end."""
    names, cases = [name for name in NAMES.split() if name not in seen], []
    for i, line in enumerate(list(filter(PERSON.match, lines))[:CASES]):
        name = rng.choice(names)
        forms = PERSON.sub(name, line), PERSON.sub(rf"\g<0> named {name}", line), f"{line.rstrip('.')} with {name}."
        cases.append(Case(forms[i % 3], name))
    return cases


def with_terms(lines: Sequence[str], seen: set[str]) -> list[Case]:
    term = re.compile(rf"(?<= )({'|'.join(word for word in GLOSSARY if GLOSSARY[word] not in seen)})\b")
    return [
        Case(line[: found.start()] + annotate(found[0], GLOSSARY[found[0]]) + line[found.end() :], GLOSSARY[found[0]])
        for line in lines
        if (found := term.search(line))
    ][:CASES]


def with_typos(line: str, rng: random.Random) -> str:
    """One wrong letter in each of some words, of those with three letters or more."""

    def misspelt(word: re.Match[str]) -> str:
        if rng.random() >= TYPO_RATE:
            return word[0]
        at = rng.randrange(len(word[0]))
        return word[0][:at] + rng.choice(string.ascii_lowercase.replace(word[0][at].lower(), "")) + word[0][at + 1 :]

    return re.sub("[A-Za-z]{3,}", misspelt, line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a work folder or a model folder")
    parser.add_argument("--data-dir", type=Path, required=True, help="with train.en.gz, val.de.gz and so on")
    parser.add_argument("--split", choices=SPLITS, default="valid")
    parser.add_argument("--misses", action="store_true", help="also print each translation that lacks its word")
    args = parser.parse_args()
    translator, rng = t2t_jax.load(args.model), random.Random(0)
    sources, references = (read(args.data_dir, f"{SPLITS[args.split]}.{language}") for language in ("en", "de"))
    seen = set(re.findall(r"\w+", " ".join(read(args.data_dir, "train.en") + read(args.data_dir, "train.de"))))

    def translate(lines: Sequence[str]) -> list[str]:
        """The model alone: `translate` would itself copy some of what is measured."""
        return [best.text for best, *_ in translator.search(lines)]

    figures = {}
    for name, lines in (("clean", sources), ("typos", [with_typos(line, rng) for line in sources])):
        figures[f"{name}_bleu"] = t2t_jax.score_translations(translate(lines), references)["bleu"]
    kinds = {"numbers": with_numbers(sources, seen, rng), "names": with_names(sources, seen, rng)}
    if "terms" in translator.config.train.augment:
        kinds["terms"] = with_terms(sources, seen)
    for name, cases in kinds.items():
        translated = zip(cases, translate([case.source for case in cases]), strict=True)
        misses = [
            f"{case.source} -> {text}" for case, text in translated if case.wanted not in re.findall(r"\w+", text)
        ]
        figures |= {f"{name}_kept": 1 - len(misses) / len(cases), f"{name}_tried": len(cases)}
        if args.misses:
            print(*misses, sep="\n")
    print(json.dumps({key: round(value, 3) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
