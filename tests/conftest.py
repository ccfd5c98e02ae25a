import os
from pathlib import Path

import pytest

# Set before JAX loads, and inherited by every subprocess: CPU only, and no look-ups of cloud hosts.
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="4",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow suites")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if "slow" in item.keywords])
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture(scope="session")
def real_data():
    """The folder of public corpora, which cannot be shipped with the project."""
    folder = os.environ.get("T2T_JAX_TEST_DATA")
    if not folder:
        pytest.skip("T2T_JAX_TEST_DATA is not set")
    return Path(folder).resolve()
