import json
import random
import re
import subprocess
import sys
import unicodedata

import numpy as np
import pytest

from t2t_jax.base.errors import InputError
from t2t_jax.tasks.bleu import choose_style, score_translations, style_of
from t2t_jax.tasks.significance import compare, describe, p_values_over_seeds

WORDS = ["ein", "Hund", "rennt", "über", "das", "Gras", "zwei", "Männer", "vor", "dem", "Hoch-Haus"]
REFERENCE = [" ".join(random.Random(line).choices(WORDS, k=8)) + "." for line in range(40)]


def with_errors(share, seed):
    rng = random.Random(seed)
    return [" ".join("falsch" if rng.random() < share else word for word in line.split()) for line in REFERENCE]


BASELINE, ALIKE, BETTER = with_errors(0.3, seed=0), with_errors(0.3, seed=1), with_errors(0.05, seed=2)


def assert_equal_to_the_sacrebleu_command(reference, *systems):
    command = [sys.executable, "-m", "sacrebleu", reference, "-i", *systems, "-m", "bleu", "chrf", "--paired-bs"]
    # Its JSON output fails on NumPy's float32, so the table is read.
    printed = subprocess.run([*command, "-f", "text", "-w", "6"], capture_output=True, check=True).stdout.decode()
    expected, *outputs = (file.read_text("utf-8").removesuffix("\n").split("\n") for file in (reference, *systems))
    ours = [
        (system, metric) for system in compare(outputs, expected, lang="de")["systems"] for metric in ("bleu", "chrf")
    ]
    for (system, metric), cell in zip(ours, re.findall(r"([\d.]+) \(([\d.]+) ± +([\d.]+)\)", printed), strict=True):
        score, mean, half = map(float, cell)
        assert [system[metric], *system[f"{metric}_interval"]] == pytest.approx([score, mean - half, mean + half])
    p_values = [f"{system[f'{metric}_p_value']:.4f}" for system, metric in ours[2:]]
    assert p_values == re.findall(r"\(p = ([\d.]+)\)", printed)


def test_scores_intervals_and_p_values_equal_the_sacrebleu_commands(tmp_path):
    texts = {"ref": REFERENCE, "baseline": BASELINE, "alike": ALIKE, "better": BETTER}
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    assert_equal_to_the_sacrebleu_command(*(tmp_path / name for name in texts))


@pytest.mark.slow
def test_two_wmt22_systems_compare_as_in_the_sacrebleu_command(real_data):
    names = ("ref.A", "hyp.Online-B", "hyp.OpenNMT")
    assert_equal_to_the_sacrebleu_command(*(real_data / "bleu" / f"wmt22.{name}.de" for name in names))


def test_only_a_real_difference_is_marked_and_a_copy_of_the_baseline_is_none():
    result = compare([BASELINE, ALIKE, BETTER, BASELINE], REFERENCE, names=["old", "alike", "1.10", "copy"])
    rows = describe(result).splitlines()[2:6]
    assert [(row.split()[0], row.count("*")) for row in rows] == [("old", 0), ("alike", 0), ("1.10", 3), ("copy", 0)]
    assert (result["systems"][3]["bleu_p_value"], result["systems"][3]["chrf_p_value"]) == (1, 1)
    assert json.loads(json.dumps(result)) == result and "bs:1000|seed:12345" in result["signature"]


@pytest.mark.parametrize("options", [{"lang": "zh"}, {"tokenize": "char"}, {"style": "paper", "lang": "German"}])
def test_each_system_scores_as_it_does_alone(options):
    references = (REFERENCE, [None, *ALIKE[1:]])
    result = compare([BASELINE, BETTER], *references, **options)
    alone = score_translations(BETTER, *references, confidence=True, **options)
    assert result["signature"] == alone["signature"]
    for key in ("bleu", "bleu_interval", "chrf", "chrf++"):
        assert result["systems"][1][key] == pytest.approx(alone[key])


def test_text_in_nfd_compares_as_in_nfc_and_each_signature_says_so():
    better, reference = ([unicodedata.normalize("NFD", line) for line in text] for text in (BETTER, REFERENCE))
    expected = compare([BASELINE, BETTER], REFERENCE)
    expected |= {key: f"{expected[key]}|norm:nfc" for key in ("signature", "chrf_signature", "chrf++_signature")}
    assert compare([BASELINE, better], reference) == expected and "nw:2" in expected["chrf++_signature"]


@pytest.mark.parametrize("arguments", [("sacrebleu", "zh", None), ("sacrebleu", None, "intl"), ("paper", "de", None)])
def test_a_signature_says_how_to_score_again(arguments):
    first = choose_style(*arguments).score(BASELINE, [REFERENCE], confidence=False)
    assert style_of(first["signature"]).score(BASELINE, [REFERENCE], confidence=False) == first


def test_a_tiny_test_set_gets_a_warning_and_blank_output_a_zero(caplog):
    result = compare([[""], REFERENCE[:1]], REFERENCE[:1])
    assert result["systems"][0]["bleu_interval"] == [0, 0] and "so few lines" in caplog.text


@pytest.mark.parametrize(
    ("systems", "options", "message"),
    [
        ([BASELINE], {}, "at least one other"),
        (BASELINE, {}, "a list of lines for each system"),
        ([BASELINE, BETTER[1:]], {}, "system 2: 39 hypotheses, but 40 lines"),
        ([BASELINE, BETTER], {"names": ["one"]}, "one name for each"),
        ([BASELINE, BETTER], {"style": "paper"}, "needs the target language"),
        ([BASELINE, BETTER], {"style": "paper", "lang": "de", "tokenize": "char"}, "not both"),
    ],
)
def test_mistakes_are_named(systems, options, message):
    with pytest.raises(InputError, match=message):
        compare(systems, REFERENCE, **options)


def test_the_command_reads_files_as_bleu_does(cli, tmp_path):
    files = [tmp_path / name for name in ("ref", "old", "new")]
    for file, lines in zip(files, (REFERENCE, BASELINE, BETTER), strict=True):
        file.write_text("\r\n".join(lines), encoding="latin-1")
    flags = ("--encoding", "latin-1", "--lang", "zh")
    expected = compare([BASELINE, BETTER], REFERENCE, names=[str(file) for file in files[1:]], lang="zh")
    assert json.loads(cli("compare", *files, *flags, "--json").out) == expected
    assert cli("compare", *files, *flags).out == describe(expected) + "\n"
    files[2].write_text("one line")
    assert "new has 1" in cli("compare", *files, *flags, status=2).err
    for file in files:
        file.write_text("")
    assert "ref is empty" in cli("compare", *files, status=2).err


def test_for_two_recipes_the_test_over_seeds_is_students():
    # With two degrees of freedom, p = 1 - t / sqrt(2 + t²). Here t = 4 / sqrt(2).
    assert p_values_over_seeds([1, 3], [[5, 7]]) == [pytest.approx(1 - (8 / 10) ** 0.5)]


def test_seeds_without_any_spread_differ_only_if_their_figures_do():
    assert p_values_over_seeds([0.1, 0.1, 0.1], [[0.1, 0.1], [7.0, 7.0]]) == [1.0, 0.0]


@pytest.mark.parametrize(("seeds", "spreads"), [(2, [1] * 10), (5, [1] * 3), (3, [1] * 9 + [4])])
def test_recipes_that_are_alike_seldom_stand_out_however_many_there_are(seeds, spreads):
    sweeps = np.random.default_rng(0).normal(0, np.array(spreads)[:, None], (100, len(spreads), seeds)).tolist()
    assert sum(min(p_values_over_seeds(first, others)) < 0.05 for first, *others in sweeps) <= 10


def test_with_two_seeds_a_real_gain_stands_out_among_many_rows():
    p_values = p_values_over_seeds([14.0, 14.3], [[15.6, 15.9], *[[14.1, 14.4]] * 8])
    assert p_values[0] < 0.05 < min(p_values[1:])
