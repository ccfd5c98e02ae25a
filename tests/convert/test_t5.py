"""T5's architecture in and out, against transformers and CTranslate2 themselves."""

import ast
import functools
import io
import json
import shutil
import sys
import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import safetensors.numpy
import sentencepiece

import t2t_jax
from t2t_jax import InputError, Translator
from t2t_jax.data.t5_vocab import T5Vocabulary
from t2t_jax.model.variants import RelativeBias
from t2t_jax.training.layout import settle_dtype
from tests.convert.support import (
    SOURCES,
    TARGETS,
    assert_same_logits,
    card_example,
    edit_json,
    load_peer,
    logits_of,
    random_translator,
    run_card,
    run_ctranslate2,
)
from tests.support import RELATIVE, assert_close, logged, write_corpus

slow = pytest.mark.slow
GERMAN, FRENCH = "translate English to German: ", "translate English to French: "
TASKS = {
    "summarization": {"prefix": "summarize: ", "length_penalty": 2.0},
    "translation_en_to_de": {"prefix": GERMAN, "num_beams": 3},
    "translation_en_to_fr": {"prefix": FRENCH, "num_beams": 2, "length_penalty": 0.5},
}
ROWS = 128  # of which the pieces leave some spare
SHAPE = RELATIVE | {"num_kv_heads": None, "start_id": 0, "d_k": 6, "d_v": 6, "fits_float16": False}


@functools.cache
def spiece(madlad=False):
    """With T5's special ids, or with MADLAD-400's and its tags."""
    layout = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "user_defined_symbols": ["▁<extra_id_0>"]}
    if madlad:
        layout = {
            "user_defined_symbols": ["<2de>", "<2fr>", "<2fr_CA>", "<2zh>", "<2zh_Hant>", "<2translate>", "<2Latn>"]
        }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*SOURCES, *TARGETS, GERMAN, FRENCH]),
        model_writer=(model := io.BytesIO()),
        **{"vocab_size": 110, "hard_vocab_limit": False, "character_coverage": 1, "minloglevel": 2} | layout,
    )
    return model.getvalue()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A random checkpoint that lists tasks as t5-small does. It is written without transformers, and so is quick."""
    folder = tmp_path_factory.mktemp("t5")
    random_translator(T5Vocabulary.of(spiece(), ROWS, "", {}), **SHAPE).export(folder, "transformers")
    edit_json(folder / "config.json", task_specific_params=TASKS, prefix=None)
    return folder


@pytest.fixture
def checkpoint(original, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(original, tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def german(original):
    imported = t2t_jax.import_model(original, langs="en-de")
    config = imported.config.replace({"decode.beam_size": 1, "decode.max_extra_length": 3, "data.max_length": 64})
    return Translator(config, imported.vocabulary, imported.params)


def edit_tensors(folder, edit):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def pieces_of(text, madlad=False):
    return sentencepiece.SentencePieceProcessor(model_proto=spiece(madlad)).encode(text, add_eos=True)


def test_the_prefix_of_the_languages_is_stored_and_only_sources_get_it(original, tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    cli("import", original, "--langs", "eng-French", "--output", tmp_path)
    model = t2t_jax.load(tmp_path)
    assert model.vocabulary.encode(SOURCES[:1]) == [pieces_of(FRENCH + SOURCES[0])]
    assert model.vocabulary.encode(SOURCES[:1], "target") == [pieces_of(SOURCES[0])]
    decode = model.config.decode
    assert (decode.beam_size, decode.alpha, decode.length_penalty) == (2, 0.5, "power")


@pytest.mark.parametrize(
    ("options", "langs", "start"),
    [
        ({"source_prefix": GERMAN.strip()}, "en-de", GERMAN),
        ({"source_prefix": "the dog: ", "langs": "de-en"}, "de-en", "the dog: "),
        ({"source_prefix": ""}, None, ""),
    ],
)
def test_a_prefix_of_ones_own_takes_the_place_of_the_listed_ones(original, options, langs, start):
    model = t2t_jax.import_model(original, **options)
    assert (model.config.data.langs, model.vocabulary.encode(["a cat"])) == (langs, [pieces_of(start + "a cat")])


@pytest.mark.parametrize(
    ("options", "task", "alpha"),
    [
        ({"source_prefix": "summarize:"}, "text", 2.0),
        ({"source_prefix": ""}, "text", 0.48),  # the checkpoint's general one
        ({"task": "text"}, "text", 0.48),
        ({"source_prefix": "translate English to Dutch:"}, "translation", 0.48),
        ({"source_prefix": "", "task": "translation"}, "translation", 0.48),
        ({"source_prefix": "", "langs": "en-nl"}, "translation", 0.48),
    ],
)
def test_a_model_that_is_not_asked_for_a_language_reads_its_input_whole(original, options, task, alpha):
    model = t2t_jax.import_model(original, **options)
    assert (model.config.data.task, model.config.decode.alpha, model.vocabulary.tags) == (task, alpha, ())
    assert model.config.data.max_length == (1024 if task == "text" else 256)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"langs": "de-en"}, r"no prefix for de-en \(it lists en-de, en-fr\)"),
        ({"langs": "en-fr", "source_prefix": GERMAN}, "the prefix for en-de, but `langs` is en-fr"),
        ({"source_prefix": "a " * 100}, "the limit is 64"),
        ({"langs": "german"}, "expected a source and a target language"),
    ],
)
def test_options_that_would_give_a_wrong_prefix_are_refused(original, options, message):
    with pytest.raises(InputError, match=message):
        t2t_jax.import_model(original, **options)


@slow
def test_with_neither_flag_each_translation_must_choose_a_listed_target(original, german):
    model = t2t_jax.import_model(original)
    with pytest.raises(InputError, match="translates into de, fr; choose one with `to`"):
        model.translate(SOURCES[:1])
    assert model.score(SOURCES[:2], TARGETS[:2], to="German") == german.score(SOURCES[:2], TARGETS[:2])
    assert model.vocabulary.encode([">>fr<< a cat"]) == [pieces_of(FRENCH + "a cat")]


@slow
def test_madlads_layout_is_read_with_its_tags_and_its_one_name_for_the_embedding(checkpoint, german):
    (checkpoint / "spiece.model").write_bytes(spiece(madlad=True))
    edit_json(checkpoint / "config.json", task_specific_params=None, eos_token_id=2, pad_token_id=1)
    edit_tensors(checkpoint, lambda x: x.update({"decoder.embed_tokens.weight": x.pop("shared.weight")}))
    model = t2t_jax.import_model(checkpoint)
    assert_close(model.params, german.params, atol=0)
    assert model.vocabulary.tags == (">>de<<", ">>fr<<", ">>fr_CA<<", ">>zh<<", ">>zh_Hant<<")
    assert model.vocabulary.pieces.index("<2fr>") in model.vocabulary.banned_ids
    source, [target] = pieces_of("<2fr> a cat", madlad=True), model.vocabulary.encode(["die"], "target")
    expected = model.score_ids([source] * 2, [target] * 2)
    assert model.score(["a cat", ">>fr<< a cat"], ["die"] * 2, to="fr") == expected
    assert model.score(["<2fr> a cat", "<2fr>a cat"], ["die"] * 2, to="de") == expected
    taiwanese = t2t_jax.import_model(checkpoint, langs="en-zh-TW").vocabulary
    assert taiwanese.source_prefix == "<2zh_Hant>"


@slow
def test_an_export_whose_vocabulary_has_byte_pieces_gives_the_same_ids_and_is_imported_again(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*SOURCES, *TARGETS]),
        model_writer=(pieces := io.BytesIO()),
        **{"vocab_size": 370, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2},
        user_defined_symbols=["<2de>"],
    )
    ours = random_translator(T5Vocabulary.of(pieces.getvalue(), 384, "<2de>", {}), **SHAPE)
    ours.export(tmp_path, "transformers")
    tokenizer, _ = peer = load_peer(tmp_path)
    assert_same_logits(peer, ours, ["Mr Muñoz sees 😀."], ["Herr Muñoz"], prefix="<2de> ")
    assert tokenizer.decode(ours.vocabulary.encode(["Muñoz"], "target")[0], skip_special_tokens=True) == "Muñoz"
    assert t2t_jax.import_model(tmp_path).vocabulary.files == ours.vocabulary.files


def shard(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    places = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        safetensors.numpy.save_file({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_shards_are_read_and_one_that_is_missing_damaged_or_elsewhere_is_named(checkpoint, german):
    shard(checkpoint)
    assert_close(t2t_jax.import_model(checkpoint).params, german.params, atol=0)
    (checkpoint / "model-1.safetensors").write_bytes((checkpoint / "model-1.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model-1\.safetensors: cannot be read"):
        t2t_jax.import_model(checkpoint)
    (checkpoint / "model-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"has no model-1\.safetensors"):
        t2t_jax.import_model(checkpoint)
    edit_json(checkpoint / "model.safetensors.index.json", weight_map={"shared.weight": "../model.safetensors"})
    with pytest.raises(InputError, match="files in its own folder"):
        t2t_jax.import_model(checkpoint)


@slow
def test_importing_saving_and_loading_never_copy_all_the_weights(tmp_path):
    wide = random_translator(T5Vocabulary.of(spiece(), ROWS, "", {}), **SHAPE | {"num_layers": 2, "d_ff": 30_000})
    wide.export(tmp_path / "checkpoint", "transformers")
    size = (tmp_path / "checkpoint" / "model.safetensors").stat().st_size
    tracemalloc.start()
    try:
        t2t_jax.import_model(tmp_path / "checkpoint").save(tmp_path / "model")
        t2t_jax.load(tmp_path / "model")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * size


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "umt5"}, 'model_type = "umt5"'),
        ("config.json", {"model_type": "longt5"}, 'model_type = "longt5"'),
        ("config.json", {"architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ("config.json", {"tokenizer_class": "ByT5Tokenizer"}, "ByT5Tokenizer"),
        ("config.json", {"dense_act_fn": "tanh"}, 'dense_act_fn = "tanh"'),
        ("config.json", {"quantization_config": {"load_in_8bit": True}}, "quantization_config"),
        ("config.json", {"eos_token_id": 5}, "eos_token_id = 5"),
        ("config.json", {"num_layers": 2}, r"they have no encoder\.block\.1"),
        ("config.json", {"d_ff": 7}, "but the config makes it"),
        ("generation_config.json", {"decoder_start_token_id": 999}, "decoder_start_token_id = 999"),
        ("tokenizer_config.json", {"tokenizer_class": "RobertaTokenizer"}, "RobertaTokenizer"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"120": {"content": "{"}}}, "added to the vocabulary"),
    ],
)
def test_a_checkpoint_that_we_would_compute_otherwise_is_refused_by_name(checkpoint, file, changes, message):
    edit_json(checkpoint / file, **changes)
    with pytest.raises(InputError, match=message):
        t2t_jax.import_model(checkpoint)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight", np.ones((8, 4)), "block.1.layer.0"),
        ("decoder.embed_tokens.weight", np.ones((ROWS, 16)), "one embedding matrix"),
        ("encoder.final_layer_norm.weight", np.ones(16, np.int8), "is in int8"),
    ],
)
def test_weights_that_we_have_no_place_for_are_refused_by_name(checkpoint, name, tensor, message):
    edit_tensors(checkpoint, lambda tensors: tensors.update({name: tensor}))
    with pytest.raises(InputError, match=message):
        t2t_jax.import_model(checkpoint)


def test_auto_never_trains_t5_in_float16_and_no_export_is_in_it(german, tmp_path):
    t4, a100 = (SimpleNamespace(platform="gpu", compute_capability=version) for version in ("7.5", "8.0"))
    german.save(tmp_path / "model")
    config = t2t_jax.load_config("finetune").replace({"data.train": [write_corpus(tmp_path, 20)]})
    t2t_jax.prepare(config, tmp_path / "run", init_from=tmp_path / "model")
    tuning = t2t_jax.Config(**t2t_jax.info(tmp_path / "run")["config"])
    assert [settle_dtype(tuning, card).model.dtype for card in (t4, a100)] == ["float32", "bfloat16"]
    with pytest.raises(InputError, match="overflow float16"):
        german.export(tmp_path / "out", "ctranslate2", quantization="float16")


@pytest.mark.parametrize(
    ("preset", "settings", "smoothing"),
    [
        ("finetune", [], 0.0),
        ("finetune", ["train.label_smoothing=0.1"], 0.1),
        ("base_ende", ["data.dataset=none"], 0.1),
    ],
)
def test_finetune_goes_on_without_label_smoothing_as_t5_was_trained(german, tmp_path, preset, settings, smoothing):
    german.save(tmp_path / "model")
    config = t2t_jax.load_config(preset, settings).replace({"data.train": [write_corpus(tmp_path, 20)]})
    t2t_jax.prepare(config, tmp_path / "run", init_from=tmp_path / "model")
    assert t2t_jax.info(tmp_path / "run")["config"]["train"]["label_smoothing"] == smoothing


@slow
def test_ids_without_text_share_the_softmax_but_are_never_written(german):
    params, vocabulary = jax.tree.map(np.array, german.params), german.vocabulary
    textless = [0, vocabulary.pieces.index("▁<extra_id_0>"), *range(110, ROWS)]
    params["embedding"]["output_table"][textless] *= 30
    loud = Translator(german.config, vocabulary, params)
    [[best]] = loud.search(SOURCES[:1])
    assert logits_of(loud).argmax(axis=-1)[0] in textless
    assert not set(best.ids) & set(textless) and best.log_prob < -10 * len(best.ids)


@slow
def test_every_chunk_of_a_long_line_gets_the_prefix_and_alignments_leave_it_out(german):
    sentences = SOURCES[:12]
    [[whole]] = german.search([" ".join(sentences)], details=True)
    parts = [best for [best] in german.search(sentences, details=True)]
    assert whole.ids == [token for part in parts for token in part.ids]
    maps = t2t_jax.attention_maps(german, "dog", "Hund")
    assert len(maps.source) == len(pieces_of(GERMAN + "dog"))
    assert {source for [best] in german.search(["dog"] * 12, details=True) for source, _ in best.alignment} == {0}


@slow
def test_an_unknown_token_is_written_as_the_sources_characters_and_is_a_word_to_align(german):
    [[best]] = german.search(["the ☃ dog"], prefixes=["der ☃ Hund"], details=True)
    assert german.vocabulary.unk_id in best.ids and best.text.startswith("der ☃ Hund")
    assert [target for _, target in sorted(best.alignment, key=lambda link: link[1])] == list(
        range(len(best.text.split()))
    )


@slow
def test_an_unknown_token_that_the_source_cannot_explain_is_left_out_and_its_line_named(german, caplog):
    [[best]] = german.search(["the dog"], prefixes=["der ☃ Hund"], first_line=7)
    assert best.text.startswith("der Hund") and "line 7: a character is left out" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.langs": "en-fr"}, "asks for en-de; for en-fr, import the checkpoint again"),
        ({"train.both_directions_steps": 2}, "needs sides that can change places"),
    ],
)
def test_a_fine_tuning_that_the_prefix_would_contradict_is_refused(german, tmp_path, changes, message):
    german.save(tmp_path / "model")
    config = t2t_jax.load_config("finetune").replace({"data.train": [write_corpus(tmp_path, 20)]} | changes)
    with pytest.raises(InputError, match=message):
        t2t_jax.train(config, tmp_path / "run", init_from=tmp_path / "model")


def test_models_with_different_prefixes_make_no_ensemble(original, tmp_path):
    for name in ("a", "the"):
        t2t_jax.import_model(original, source_prefix=name).save(tmp_path / name)
    with pytest.raises(InputError, match="its source prefix is 'the', not 'a'"):
        t2t_jax.load(tmp_path / "a", ensemble=[tmp_path / "the"])


@pytest.mark.parametrize("options", [{}, {"langs": "en-fr"}, {"source_prefix": "a dog"}])
def test_an_export_is_imported_again_with_its_prefixes(original, tmp_path, options):
    (model := t2t_jax.import_model(original, **options)).export(tmp_path, "transformers")
    back = t2t_jax.import_model(tmp_path)
    assert (back.config, back.vocabulary.files) == (model.config, model.vocabulary.files)
    assert_close(back.params, model.params, atol=1e-6)


def test_a_prefix_stays_text_in_the_model_card(original, tmp_path):
    hostile = "\n```\n'\"{0}\\ <b>\x1b\u202e"
    t2t_jax.import_model(original, source_prefix=hostile).export(tmp_path, "transformers")
    card = (tmp_path / "README.md").read_text()
    [line] = [line for line in card_example(tmp_path).splitlines() if line.startswith("prefix = ")]
    assert ast.literal_eval(line.removeprefix("prefix = ")) == " ".join(hostile.split()) + " "
    assert card.count("<b>") == 1 and card.replace("\n", "").isprintable()


def built_by_transformers(folder, family="T5", **settings):
    """A random checkpoint with an output matrix of its own, and with spiece.model as its only tokenizer file."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 4}
    sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "vocab_size": ROWS}
    config = getattr(transformers, f"{family}Config")(**sizes | settings, decoder_start_token_id=0)
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    (folder / "spiece.model").write_bytes(spiece())
    return model


@slow
@pytest.mark.parametrize("has_own_output", [False, True])
@pytest.mark.parametrize(
    ("family", "settings", "as_transformers_4_wrote"),
    [
        ("T5", {}, {}),
        ("T5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, {}),
        ("T5", {"feed_forward_proj": "gated-gelu"}, {"tie_word_embeddings": False}),
        ("MT5", {}, {}),
    ],
)
def test_logits_are_transformers_own_however_the_output_is_tied_and_scaled(
    tmp_path, family, settings, as_transformers_4_wrote, has_own_output
):
    built_by_transformers(tmp_path, family, **settings)
    if as_transformers_4_wrote:
        config = json.loads((tmp_path / "config.json").read_text())
        later_keys = ("scale_decoder_outputs", "dense_act_fn", "is_gated_act")
        config = {key: value for key, value in config.items() if key not in later_keys}
        (tmp_path / "config.json").write_text(json.dumps(config | as_transformers_4_wrote))
    if has_own_output:
        edit_tensors(tmp_path, lambda x: x.update({"lm_head.weight": x["shared.weight"][::-1].copy()}))
    ours = t2t_jax.import_model(tmp_path, source_prefix=GERMAN)
    assert ours.config.model.tie_embeddings != has_own_output
    assert_same_logits(load_peer(tmp_path), ours, prefix=GERMAN)


@slow
def test_a_checkpoint_as_transformers_5_saves_it_needs_no_sentencepiece_file(tmp_path):
    built_by_transformers(tmp_path / "old")
    tokenizer, model = load_peer(tmp_path / "old")
    tokenizer.save_pretrained(tmp_path / "new")
    model.bfloat16().save_pretrained(tmp_path / "new", max_shard_size="10KB")
    assert not {"spiece.model", "model.safetensors"} & {file.name for file in (tmp_path / "new").iterdir()}
    old, new = (t2t_jax.import_model(tmp_path / name) for name in ("old", "new"))
    texts = [*SOURCES, "ｔｈｅ ﬁ ☃ </s> <pad>"]
    assert new.vocabulary.encode(texts) == old.vocabulary.encode(texts)
    assert (new.vocabulary.pieces, new.vocabulary.banned_ids) == (old.vocabulary.pieces, old.vocabulary.banned_ids)
    assert_same_logits(load_peer(tmp_path / "new"), new)


@slow
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (32, 256), (64, 128), (64, 1024), (16, 64), (10, 20)])
def test_every_distance_has_transformers_bucket(buckets, distance):
    torch, t5 = pytest.importorskip("torch"), pytest.importorskip("transformers.models.t5.modeling_t5")
    offsets = np.arange(-2100, 2100)
    bias = RelativeBias(t2t_jax.ModelConfig(relative_buckets=buckets, relative_distance=distance, num_heads=1))
    params = {"params": {"bias": np.arange(buckets, dtype=np.float32)[:, None]}}
    for causal in (False, True):
        theirs = t5.T5Attention._relative_position_bucket(torch.tensor(offsets), not causal, buckets, distance)
        ours = jax.jit(bias.apply, static_argnums=2)(params, offsets[None, None], causal)
        assert ours.ravel().tolist() == theirs.tolist()


@slow
def test_fine_tuning_starts_at_transformers_loss_and_its_result_exports(original, german, tmp_path):
    pairs = [(SOURCES[0], TARGETS[0])]
    german.save(tmp_path / "model")
    settings = ["train.steps=3", "train.warmup_steps=1", "train.log_every=1", "train.learning_rate=0.01"]
    settings += ["model.dropout=0", "train.label_smoothing=0", "train.batch_tokens=256", "data.max_length=256"]
    settings += ["data.holdout=0", "train.select=last"]
    config = t2t_jax.load_config("finetune", settings).replace({"data.train": [write_corpus(tmp_path, pairs)]})
    t2t_jax.train(config, tmp_path / "run", init_from=tmp_path / "model")
    tokenizer, model = load_peer(original)
    loss = model(**tokenizer([GERMAN + SOURCES[0]], text_target=TARGETS[:1], return_tensors="pt")).loss.item()
    losses = logged(tmp_path / "run")
    assert losses[1] == pytest.approx(loss, abs=1e-3) and losses[3] < loss

    (tuned := t2t_jax.load(tmp_path / "run")).export(tmp_path / "hf", "transformers")
    assert_same_logits(load_peer(tmp_path / "hf"), tuned, prefix=GERMAN)
    peer, source, target = run_ctranslate2(tuned, tmp_path / "ct2")
    [theirs] = peer.score_batch(
        source.encode([GERMAN + SOURCES[0]], out_type=str), target.encode(TARGETS[:1], out_type=str)
    )
    logits, [ids] = logits_of(tuned)[: len(theirs.log_probs)], tuned.vocabulary.encode(TARGETS[:1], "target")
    logits[:, list(tuned.vocabulary.banned_ids)] = -np.inf  # which it cannot ban in another way
    assert_close(np.array(theirs.log_probs), np.asarray(jax.nn.log_softmax(logits))[range(len(ids)), ids], atol=1e-4)


@pytest.fixture
def t5_small(on_the_hub):
    return on_the_hub("google-t5/t5-small")


@slow
def test_the_real_t5_small_translates_and_scores_as_in_transformers(t5_small):
    ours, (tokenizer, model) = t2t_jax.import_model(t5_small, langs="en-de"), load_peer(t5_small)
    [house], [name] = ours.search(["The house is wonderful.", "Mr Muñoz is here."], beam_size=1)
    assert (house.text, name.text) == ("Das Haus ist wunderbar.", "Herr Muñoz ist hier.")
    loss = model(**tokenizer([GERMAN + "The house is wonderful."], text_target=[house.text], return_tensors="pt")).loss
    assert house.log_prob == pytest.approx(-loss.item() * len(house.ids), abs=1e-3)
    assert (ours.config.decode.beam_size, ours.config.decode.alpha) == (4, 1.0)


@slow
@pytest.mark.parametrize("format", ["transformers", "ctranslate2"])
def test_the_card_of_the_real_t5_small_gives_it_its_prefix(t5_small, tmp_path, monkeypatch, format):
    pytest.importorskip(format)
    t2t_jax.import_model(t5_small, langs="en-fr").export(tmp_path, format)
    assert run_card(tmp_path, monkeypatch)["translate"](["The house is wonderful."]) == ["La maison est merveilleuse."]
