import json
import shutil
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import t2t_jax
from t2t_jax import AttentionMaps, InputError
from t2t_jax.tools.report import summarize

SENTENCE = "The dog has seen the cat."
HOSTILE = ["<script>document.title='x'</script>", r"$\x$", '"{{maps}}&amp;']


@pytest.fixture(scope="module")
def maps(translator):
    return t2t_jax.attention_maps(translator, SENTENCE)


@pytest.fixture
def hostile_maps():
    weights = np.random.default_rng(0).dirichlet(np.ones(3), (3, 2, 2, 3))
    return AttentionMaps(HOSTILE, HOSTILE, *weights)


@pytest.fixture
def hostile_run(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "<i>a|$b$")
    (folder / "outputs" / "test.hyp").write_text("\n".join(HOSTILE))
    return folder


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        yield driver.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page raises an error or asks for any other file."""
    page, errors, requests = browser.new_page(offline=True), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    yield lambda file: page.goto(file.as_uri()) and page
    assert (errors, len(requests)) == ([], 1)


def test_maps_are_distributions_over_the_right_tokens(maps):
    assert maps.source == ["The", "dog", "has", "seen", "the", "cat", ".", "</s>"]
    assert maps.target == ["Der", "Hund", "hat", "die", "Katze", "gesehen", ".", "</s>"]
    for weights in (maps.encoder, maps.decoder, maps.cross):
        assert weights.shape == (1, 4, 8, 8)
        np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)
    assert not np.triu(maps.decoder, 1).any()
    assert maps.source[maps.cross[0, :, maps.target.index("Katze")].mean(axis=0).argmax()] == "cat"


@pytest.mark.slow
def test_a_multilingual_models_map_has_the_tag_that_its_search_adds():
    config = t2t_jax.load_config("demo", ["model.num_layers=1"])
    vocabulary = t2t_jax.train_vocabulary([SENTENCE, "Der Hund."], 300, [">>de<<", ">>fr<<"])
    params = t2t_jax.init_params(t2t_jax.Transformer(config.model, len(vocabulary)), jax.random.key(0))
    maps = t2t_jax.attention_maps(t2t_jax.Translator(config, vocabulary, params), SENTENCE, "Der Hund.")
    assert maps.source[0] == ">>de<<"


def test_the_command_writes_a_picture_and_refuses_other_kinds(cli, trained, tmp_path, translator):
    cli("attention", trained, SENTENCE, "--output", tmp_path / "map.png", "--kind", "cross")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    assert ".svg" in cli("attention", trained, SENTENCE, "--output", tmp_path / "map.jpg", status=2).err
    cli("attention", trained, SENTENCE, "--output", tmp_path / "map.pdf", "--heads", "1,3", "--word", "seen")
    assert (tmp_path / "map.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(InputError, match="1 to 127"):
        t2t_jax.attention_maps(translator, " ")


@pytest.mark.parametrize("style", ["lines", "grid"])
def test_labels_in_a_picture_stay_text(hostile_maps, tmp_path, style):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        hostile_maps.save(tmp_path / "map.svg", kind="encoder", layer=2, style=style)
    assert set(HOSTILE) <= set(ElementTree.parse(tmp_path / "map.svg").getroot().itertext())


def lines_drawn(maps, monkeypatch, tmp_path, **options):
    """For each panel, the opacity of each head's line from a query to a key."""
    figures = []
    monkeypatch.setattr("t2t_jax.tools.attention.encode", lambda figure, _: figures.append(figure) or b"")
    maps.save(tmp_path / "map.pdf", **options)

    def opacities(lines):
        return {
            tuple(line[:, 0]): colour[3] for line, colour in zip(lines.get_segments(), lines.get_colors(), strict=True)
        }

    return [list(map(opacities, axes.collections)) for axes in figures[0].axes]


def test_lines_have_the_weights_of_the_chosen_heads_and_word(monkeypatch, tmp_path):
    tokens, weights = ["a", "n", "t", "an", "t", "an"], np.random.default_rng(0).dirichlet([50] * 6, (3, 2, 4, 6))
    maps = AttentionMaps(tokens, tokens, *weights, source_joined=[1, 2, 4])

    def expected(head, queries):
        return pytest.approx({(query, key): head[query, key] for query in queries for key in range(6)})

    by_head = lines_drawn(maps, monkeypatch, tmp_path, kind="cross", layer=1, heads=[4, 2])
    assert by_head == [[expected(maps.cross[0, 3], range(6))], [expected(maps.cross[0, 1], range(6))]]
    for word, queries in (("an", [5]), ("ant", range(5)), ("n", [1])):
        drawn = lines_drawn(maps, monkeypatch, tmp_path, heads=[1, 3], word=word)
        assert drawn == [[expected(maps.encoder[1, 0], queries), expected(maps.encoder[1, 2], queries)]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": [0]}, "no head 0; choose `heads` from 1 to 2"),
        ({"layer": 3}, "no encoder attention in layer 3"),
        ({"word": "dog", "kind": "cross"}, "the target has no word 'dog'"),
        ({"word": ""}, "the source has no word ''"),
        ({"word": "a", "style": "grid"}, "a grid shows all words"),
    ],
)
def test_a_picture_of_what_is_not_there_is_refused(hostile_maps, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        hostile_maps.save(tmp_path / "map.svg", **options)


@pytest.mark.parametrize("only", [{"kind": "cross"}, {"layer": 1}, {"heads": [1]}, {"word": "a"}])
def test_a_page_refuses_the_options_of_a_picture(hostile_maps, tmp_path, only):
    with pytest.raises(InputError, match=r"are for a picture"):
        hostile_maps.save(tmp_path / "map.html", **only)


def test_the_markdown_table_has_the_runs_figures_and_its_name_as_text(hostile_run, tmp_path, cli):
    results = json.loads((hostile_run / "results.json").read_text())
    printed = cli("report", tmp_path, "--output", tmp_path / "table.md").out
    assert printed == (tmp_path / "table.md").read_text() and "Paper's" not in printed
    assert rf"| \<i\>a\|$b$ | {results['parameters']:>12,} |     250 |" in printed
    assert summarize(hostile_run)["time_flops"] == pytest.approx(results["train_seconds"] * 4 * 9.5e12)


def test_the_papers_figures_stand_beside_a_run_of_its_preset_only(tmp_path):
    for overrides, expected in ((["train.seed=3"], 28.4), (["train.steps=10"], None)):
        config = t2t_jax.load_config("big_ende", overrides).model_dump(mode="json")
        (tmp_path / "config.json").write_text(json.dumps({"config": config}))
        assert summarize(tmp_path).get("paper_test_bleu") == expected


@pytest.mark.slow
def test_the_attention_page_follows_the_pointer_the_layer_and_the_head(visit, hostile_maps, tmp_path):
    hostile_maps.save(tmp_path / "map.html")
    page = visit(tmp_path / "map.html")
    assert page.locator("#queries div").all_text_contents() == HOSTILE and page.title() == "Attention"
    for kind, layer, head in (("cross", 1, 2), ("decoder", 2, 1)):
        for name, value in (("kind", kind), ("layer", layer), ("head", head)):
            page.select_option(f"#{name}", str(value))
        page.locator("#queries div").nth(layer).hover()
        shown = [int(text[:-1]) for text in page.locator("#keys small").all_text_contents()]
        assert shown == pytest.approx(100 * getattr(hostile_maps, kind)[layer - 1, head - 1, layer], abs=0.6)


@pytest.mark.slow
def test_the_report_page_shows_curves_and_samples_as_text(visit, hostile_run, trained, tmp_path):
    t2t_jax.report([hostile_run, trained], tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    assert page.locator("#runs td:first-child").all_text_contents() == [hostile_run.name, "trained"]
    assert page.locator("svg").count() == 5 and page.title() == "Training report"
    samples = page.locator("details").first
    assert samples.locator("td:nth-child(2)").all_text_contents() == HOSTILE
    samples.locator("summary").click()
    assert not samples.locator("table").is_visible()
