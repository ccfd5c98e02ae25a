"""Several updates in one launch, as a GPU takes them for a small model."""

import pytest

import t2t_jax
from t2t_jax.training import layout, loop, loss_scale
from tests.support import assert_close, logged, tiny_config, weights
from tests.training.accidents import signal_before


@pytest.mark.parametrize(
    ("preset", "devices", "platform", "updates"),
    [("multi30k", 1, "gpu", 32), ("base_ende", 1, "gpu", 1), ("multi30k", 1, "cpu", 1), ("multi30k", 8, "tpu", 1)],
)
def test_only_a_gpu_takes_several_updates_at_once_and_only_small_ones(preset, devices, platform, updates):
    config = t2t_jax.load_config(preset)
    assert layout.updates_a_launch(config, config.vocab.size, devices, platform) == updates


@pytest.mark.slow
@pytest.mark.usefixtures("own_updates")
@pytest.mark.parametrize("settings", [[], ["model.dtype=float16", "train.both_directions_steps=2"]])
def test_a_run_is_the_same_however_many_updates_a_launch_has(corpus, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**18)  # so that float16's first updates overflow
    config = tiny_config(corpus, "train.steps=14", "train.log_every=5", *settings)
    single = t2t_jax.train(config, tmp_path / "single", test=False)

    counts, launched = [], loop.Launched
    monkeypatch.setattr(layout, "updates_a_launch", lambda *_: 3)
    monkeypatch.setattr(loop, "launches_ahead", lambda _: 1)  # as on a GPU
    monkeypatch.setattr(loop, "Launched", lambda *fields: counts.append(len(fields[-1])) or launched(*fields))
    with pytest.raises(KeyboardInterrupt):
        t2t_jax.train(config, tmp_path / "several", test=False, callbacks=signal_before(6))
    counts.clear()
    several = t2t_jax.train(config, tmp_path / "several", test=False)
    assert counts == [3, 1, 3, 1]  # from step 6, with a checkpoint after 9 and a line of the log after 10
    for key in ("loss", "target_tokens", "skipped", "epoch", "loss_scale"):
        assert logged(tmp_path / "several", key) == pytest.approx(logged(tmp_path / "single", key), rel=1e-4)
    assert several["skipped_updates"] == single["skipped_updates"] and (single["skipped_updates"] > 2) == bool(settings)
    assert_close(weights(tmp_path / "several"), weights(tmp_path / "single"), atol=1e-5)
