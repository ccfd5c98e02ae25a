import json
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t2t_jax
from t2t_jax import InputError, Sampling, Translator
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.decode import network
from t2t_jax.decode.live_step import LiveCache, can_step_live, step_live
from t2t_jax.decode.network import Member
from t2t_jax.model.cache import slot_tokens
from t2t_jax.search.search import LiveRows
from tests.support import (
    RELATIVE,
    ROTARY,
    SMALL,
    assert_close,
    batch_of,
    finish,
    slow,
    small_model,
    spawn,
    write_corpus,
)

SOURCES, TARGETS = zip(*demo_pairs("test"), strict=True)


@pytest.fixture(scope="module")
def untrained(translator):
    """Random weights, which seldom end a sentence."""
    config = t2t_jax.Config(model=SMALL, data={"max_length": 128}, decode={"max_extra_length": 5, "beam_size": 2})
    return Translator(config, translator.vocabulary, small_model(len(translator.vocabulary))[1])


def test_output_comes_back_in_order(translator):
    outputs = translator.translate(SOURCES)
    assert np.mean([output == target for output, target in zip(outputs, TARGETS, strict=True)]) > 0.8
    assert translator.translate(SOURCES[::-1]) == outputs[::-1]


@pytest.mark.slow
def test_a_short_sentence_is_the_same_alone_and_beside_a_long_one_even_at_its_limit(untrained):
    [[alone]], [_, [beside]] = untrained.search(["the cat"]), untrained.search(["the " * 99, "the cat"])
    assert alone.ids == beside.ids and alone.log_prob == pytest.approx(beside.log_prob, abs=1e-4)
    assert len(alone.ids) == 3 + 5 and untrained.vocabulary.eos_id not in alone.ids and alone.text


def test_blank_lines_stay_blank_and_others_never_are(translator):
    first, *others = translator.translate(["Hi", "", "   "])
    assert first and others == ["", ""]
    params = jax.tree.map(np.array, translator.params)
    # One channel of the decoder's output is always 100, and only the end token reads it.
    params["embedding"]["table"][:, 0] = np.arange(len(translator.vocabulary)) == translator.vocabulary.eos_id
    params["decoder_0"]["feed_residual"]["norm"]["bias"][0] = 100
    [[eager_to_end]] = Translator(translator.config, translator.vocabulary, params).search(["Hi"])
    assert eager_to_end.text and len(eager_to_end.ids) == 2


def test_a_5000_token_line_is_translated_sentence_by_sentence_with_a_warning(translator, caplog):
    lines = [SOURCES[0], " ".join(SOURCES * 3), SOURCES[1]]
    assert len(translator.vocabulary.encode(lines)[1]) > 5000
    separately = translator.translate(SOURCES)
    assert translator.translate(lines, split="long") == [separately[0], " ".join(separately * 3), separately[1]]
    assert "1 of 3 lines had more than the model's 32 tokens" in caplog.text and "chunks: line 2\n" in caplog.text


def test_a_line_over_1_mb_is_refused_with_its_number_and_the_limit(translator):
    with pytest.raises(InputError, match="line 2 is longer than the limit of 1,000,000 bytes"):
        translator.translate(["a", "é" * 500_001])


@pytest.mark.parametrize("sampling", [None, Sampling(temperature=1.5)])
def test_scoring_the_nbest_ids_gives_the_searchs_own_log_probabilities(translator, sampling):
    sources = [*SOURCES[:3], "Hi"]
    found = translator.search(sources, nbest=4, sampling=sampling)
    ids = [source for source in translator.vocabulary.encode(sources) for _ in range(4)]
    scores = translator.score_ids(ids, [h.ids for nbest in found for h in nbest])
    assert scores == pytest.approx([h.log_prob for nbest in found for h in nbest], abs=1e-3)


def test_search_and_score_give_one_figure_however_a_line_is_spelled(translator):
    sources = ["The Dog Sees The Cat.", "THE DOG SEES THE CAT.", "- The d\u00adog sees <b>the</b> cat."]
    found = [best for [best] in translator.search(sources)]
    scores = translator.score_ids(translator.vocabulary.encode(sources), [best.ids for best in found])
    assert scores == pytest.approx([best.log_prob for best in found], abs=1e-3)
    assert translator.score(sources[:1], [found[0].text]) == pytest.approx(scores[:1], abs=1e-3)


def test_a_plain_line_that_fits_enters_no_file_of_text(translator):
    def packages_entered(**options):
        files = set()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            translator.translate(["THE DOG sees {0}. Go.", ""], **options)
        finally:
            sys.setprofile(None)
        return {Path(file).parent.name for file in files if Path(file).parent.parent.name == "t2t_jax"}

    assert packages_entered(split="sentences") - packages_entered(split="long") >= {"text"}


def test_loading_a_model_imports_no_readers_and_no_converters(trained):
    script = "import sys, t2t_jax; t2t_jax.load(sys.argv[1]); print(*sys.modules)"
    modules, _ = finish(spawn(trained / "model", program=("-c", script)))
    packages = {name.split(".")[1] for name in modules.split() if name.startswith("t2t_jax.")}
    assert packages == {"base", "config", "devices", "kernels", "model", "search", "data", "store", "tasks"} | {
        *("decode", "text", "translate")
    }


def test_handling_text_imports_no_jax():
    script = "import sys, t2t_jax.text.layout; print(*sys.modules)"
    modules = finish(spawn(program=("-c", script)))[0].split()
    assert "t2t_jax.text.draft" in modules and "jax" not in modules


def test_a_class_of_ones_own_is_told_once_that_it_is_stepped_whole(caplog):
    class OwnModel(t2t_jax.Transformer):
        pass

    stock, _ = small_model()
    with caplog.at_level("INFO", "t2t_jax"):
        assert can_step_live(stock) and not any(can_step_live(OwnModel(stock.config, 23)) for _ in range(2))
    assert len(caplog.messages) == 1 and "OwnModel is your own class" in caplog.text


@pytest.mark.slow
def test_lengths_1_to_100_take_at_most_three_compilations_and_none_on_a_second_pass(untrained, caplog):
    def translate_and_count():
        caplog.clear()
        with caplog.at_level("DEBUG", "jax"):  # `jax.log_compiles` would miss the worker threads
            outputs = untrained.translate(["the " * n for n in range(1, 101)], beam_size=1)
        return outputs, sum(message.startswith("Compiling") for message in caplog.messages)

    first, compilations = translate_and_count()
    assert 0 < compilations <= 3
    assert translate_and_count() == (first, 0)


def plain_search(translator, line, **options):
    """The paper's search on one sentence, with nothing of the pool."""
    [ids], model = translator.vocabulary.encode([line]), translator.model.bind({"params": translator.params})
    limit = len(ids) + options.pop("max_extra_length")
    options |= {"max_length": limit, "eos_id": 0, "min_length": 1, "reorder": t2t_jax.Cache.reorder}

    @jax.jit
    def search():
        cache = model.start(t2t_jax.pad([ids]), limit, options["beam_size"])
        return t2t_jax.beam_search(model.step, cache, np.array([limit]), **options)

    found = search()
    return found.ids[0, 0, : found.lengths[0, 0]].tolist(), float(found.scores[0, 0])


def test_the_cached_search_finds_what_greedy_decoding_without_a_cache_finds(translator):
    [[found]] = translator.search(SOURCES[:1], beam_size=1)
    source, target = t2t_jax.pad(translator.vocabulary.encode(SOURCES[:1])), t2t_jax.pad([found.ids])
    logits = jax.jit(translator.model.apply)({"params": translator.params}, source, target)
    assert logits[0].argmax(axis=-1).tolist() == found.ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"beam_size": 2, "max_extra_length": 45}, id="output that outgrows the first pool"),
        pytest.param({"beam_size": network.WIDEST_SHARED_CACHE + 1, "max_extra_length": 5}, id="a wide beam"),
    ],
)
def test_the_translator_finds_what_the_plain_search_finds(untrained, options):
    [[found]], (ids, score) = untrained.search(["the cat"], **options), plain_search(untrained, "the cat", **options)
    assert found.ids == ids and found.score == pytest.approx(score, abs=1e-3)
    assert len(ids) == 3 + options["max_extra_length"]


@pytest.mark.parametrize(
    "settings", [RELATIVE, *slow({}, {"pre_norm": True, "positions": "learned", "attention_bias": True}, ROTARY)]
)
def test_a_step_on_the_live_hypotheses_gives_the_logits_of_a_whole_step(settings):
    model, params = small_model(**settings)
    is_live, previous = np.array([[1, 1, 0], [0, 0, 0], [1, 0, 1]], bool), np.arange(9).reshape(3, 3)

    @jax.jit
    def both_ways(source):
        bound, rows, positions = model.bind({"params": params}), LiveRows.of(is_live, 5), np.array([1, 1, 0])
        _, cache = bound.step(bound.start(source, 3, 3), previous, 0)
        cache = cache._replace(ancestors=cache.ancestors & (positions > 0)[:, None, None])
        member, state = Member(model, params), LiveCache(cache, slot_tokens(cache))
        lean, (lean_cache, _) = step_live(member, state, jnp.asarray(previous), jnp.asarray(positions), rows)
        whole, cache = bound.step(cache, previous, positions)
        next_logits = [bound.step(each, previous, positions + 1)[0][is_live] for each in (lean_cache, cache)]
        return (lean[:4], next_logits[0]), (whole[is_live], next_logits[1])

    assert_close(*both_ways(batch_of([3, 5, 2]).source))


@pytest.mark.slow
def test_the_fast_search_does_not_depend_on_the_neighbours_that_it_waits_for(untrained):
    options = {"search": "fast", "beam_size": 4}
    among_others = untrained.search(SOURCES[:80], **options)
    for line, [found] in zip(SOURCES[:80:5], among_others[::5], strict=True):
        [[alone]] = untrained.search([line], **options)
        assert found.ids == alone.ids and found.log_prob == pytest.approx(alone.log_prob, abs=1e-3)


@pytest.mark.slow
def test_the_fast_search_finds_the_same_where_it_reuses_the_caches_slots(untrained):
    class KeepsEverySlot(t2t_jax.Transformer):
        """A class of one's own is stepped whole."""

    model, params = small_model(len(untrained.vocabulary), **RELATIVE)
    config = t2t_jax.Config(model=model.config, decode={"search": "fast", "max_extra_length": 70})
    lean, plain = (
        Translator(config, untrained.vocabulary, params, kind(model.config, model.vocab_size)).search(SOURCES[:2])
        for kind in (t2t_jax.Transformer, KeepsEverySlot)
    )
    for [found], [expected] in zip(lean, plain, strict=True):
        assert found.ids == expected.ids and found.log_prob == pytest.approx(expected.log_prob, abs=1e-3)
        assert len(found.ids) > 48  # the first pool's room


@pytest.mark.slow
def test_the_work_of_a_wide_beam_grows_with_its_width_and_not_with_the_square(untrained):
    def flops_of_a_step(width):
        source, model, params = t2t_jax.pad([[5] * 32]), untrained.model, untrained.params
        cache = model.apply({"params": params}, source, 40, network.cache_width(width), method="start")
        decoder = network.model_decoder(network.Member(model, params), cache, width, ())
        lowered = jax.jit(decoder.step).lower(decoder.state, np.zeros((1, width), np.int32), np.zeros(1, np.int32))
        return lowered.cost_analysis()["flops"]

    assert flops_of_a_step(256) / flops_of_a_step(32) == pytest.approx(8, rel=0.05)


@pytest.mark.slow
def test_the_fast_search_is_a_setting_an_argument_and_a_flag(cli, trained, translator, tmp_path):
    fast = Translator(translator.config.replace({"decode.search": "fast"}), translator.vocabulary, translator.params)
    outputs, [source, _] = fast.translate(SOURCES), write_corpus(tmp_path, demo_pairs("test"))
    assert np.mean([output == target for output, target in zip(outputs, TARGETS, strict=True)]) > 0.8
    assert translator.translate(SOURCES, search="fast") == outputs
    assert cli("translate", trained, "--input", source, "--search", "fast").out.splitlines() == outputs
    with pytest.raises(InputError, match=r"decode\.search = 'quick'"):
        translator.translate(SOURCES, search="quick")


def test_a_lines_samples_depend_on_its_number_and_the_seed_alone(translator):
    def draw(lines, seed=0, first_line=1):
        found = translator.search(lines, sampling=Sampling(1.5, seed=seed), nbest=4, first_line=first_line)
        return [[h.text for h in nbest] for nbest in found]

    both = draw(["The cat"] * 2)
    assert both[0] != both[1] and draw(["The cat"], first_line=2) == both[1:] and draw(["The cat"] * 2, seed=1) != both


def test_a_forced_prefix_is_kept(translator):
    forced, free = translator.translate([SOURCES[0]] * 2, prefixes=["Wir wissen, dass 😀", ""])
    assert forced.startswith("Wir wissen, dass 😀") and [free] == translator.translate(SOURCES[:1])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"search": "fast"}, {"sampling": Sampling(top_k=1)}])
def test_a_prefix_whose_last_word_was_ended_is_not_lengthened(translator, options):
    vocabulary = translator.vocabulary
    # A sentence in which the model goes on with a word, and its translation up to there.
    source, ids, cut = next(
        (source, ids, cut)
        for source, [[*_, ids]] in zip(SOURCES, translator.search(SOURCES[:20]), strict=False)
        for cut in range(1, len(ids) - 1)
        if vocabulary.pieces[ids[cut]].isalpha()
    )
    start, whole = vocabulary.decode(ids[:cut]), vocabulary.decode(ids)
    prefixes = [start, f"{start} ", f"{start}\n", f"{whole} ", " "]
    found = [best for [best] in translator.search([source] * 5, prefixes=prefixes, **options)]
    assert [each.text == whole for each in found] == [True, False, True, True, True]
    assert f"{found[1].text} ".startswith(f"{start} ")
    assert translator.score_ids(vocabulary.encode([source]), [found[1].ids]) == pytest.approx(
        [found[1].log_prob], abs=1e-3
    )


def test_references_reach_the_scorer_unchanged(translator, tmp_path, caplog):
    references = [TARGETS[0] + " ½", "wort " * 300 + TARGETS[1], ""]
    corpus = write_corpus(tmp_path, list(zip(SOURCES, references, strict=False)))
    expected = t2t_jax.score_translations(translator.translate(SOURCES[:3]), references)
    assert t2t_jax.evaluate(translator, corpus) == expected and expected["lines"] == 3
    assert "1 pairs have one empty side and are scored all the same, the first at line 3" in caplog.text


def test_a_right_translation_scores_above_a_wrong_one(translator):
    right, wrong = translator.score([SOURCES[0]] * 2, TARGETS[:2])
    assert wrong < -10 < right < 0


def test_one_string_is_not_taken_for_a_list(translator):
    with pytest.raises(TypeError, match="not one string"):
        translator.translate("Hi")


def test_a_model_folder_stands_alone_after_a_move(trained, translator, tmp_path):
    moved = shutil.copytree(trained / "model", tmp_path / "a new place")
    assert str(trained.parent) not in (moved / "config.json").read_text()
    assert t2t_jax.load(moved).translate(SOURCES[:2]) == translator.translate(SOURCES[:2])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda b: json.dumps(json.loads(b) | {"format_version": 2}).encode(), "has format version 2"),
        ("config.json", lambda b: b[:50], "config.json: is damaged"),
        ("config.json", lambda b: b.replace(b'"d_ff": 256', b'"d_ff": 8'), "but the config makes it"),
        ("model.safetensors", lambda b: b[:-1] + b"x", "model.safetensors: is damaged"),
        ("model.safetensors", None, "model.safetensors: is missing"),
        ("vocab.model", None, "vocab.model: is missing"),
        ("config.json", None, "it has no config.json"),
    ],
)
def test_a_newer_damaged_or_missing_file_is_named(trained, tmp_path, name, damage, message):
    file = shutil.copytree(trained / "model", tmp_path / "model") / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(InputError, match=message):
        t2t_jax.load(file.parent)
