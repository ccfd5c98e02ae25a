import shutil

import pytest

import t2t_jax
from tests.support import tiny_config, write_corpus


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), 100)


@pytest.fixture(scope="session")
def finished(tmp_path_factory, corpus):
    """A run of ten steps. Tests that change it take `copy`."""
    folder = tmp_path_factory.mktemp("finished")
    t2t_jax.train(tiny_config(corpus), folder)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")
