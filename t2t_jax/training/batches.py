"""A run's batches: `device_batches` for our loop, and `batches` for a loop of one's own."""

import collections
import concurrent.futures
import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from t2t_jax.base import files
from t2t_jax.base.batch import Batch
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config
from t2t_jax.data import packing
from t2t_jax.data.augment.window import Augmenter
from t2t_jax.data.packing import Cursor
from t2t_jax.data.prepared import Prepared
from t2t_jax.data.store import TokenStore
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.devices import parallel
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.tasks import fit_rows
from t2t_jax.training.launches import stack_batches
from t2t_jax.training.layout import Layout

log = logging.getLogger(__name__)
PREFETCH = 32  # launches that are built ahead, so that the devices stay busy while a shuffle window is packed
Sentences = Sequence[str] | Sequence[Sequence[int]]


def _stream(
    store: TokenStore,
    data: Prepared | None,
    vocabulary: Vocabulary | None,
    config: Config,
    cursor: Cursor,
    own_rows: range,
) -> Iterator[tuple[Batch, Cursor]]:
    """`data` is where the pairs were prepared, if they were."""
    mixture, augment = data.mixture() if data else None, None
    if config.train.augment:
        if vocabulary is None:
            raise TypeError("train.augment needs the vocabulary of the ids")
        corpora = data.report["train"].get("corpora", []) if data else []
        augment = Augmenter(config, vocabulary, store, [corpus["pairs"] for corpus in corpora], mixture)
    return packing.batches(
        store, config.data.row_lengths, config.rows_per_update, config.train.seed, cursor, own_rows, mixture, augment
    )


@contextlib.contextmanager
def device_batches(
    store: TokenStore, data: Prepared, config: Config, cursor: Cursor, mesh: Mesh, layout: Layout
) -> Iterator[Callable[[int], tuple[Batch, list[Cursor]]]]:
    """Yields `send(count)`, which puts the next batches on the devices and gives the data cursor after each.

    A host builds only its own rows, in another thread. That thread must not send them to the devices: when a program
    first runs, cuDNN records a GPU's stream, and fails if a transfer joins it meanwhile.
    """
    own_devices = [i for i, device in enumerate(mesh.devices) if device.process_index == jax.process_index()]
    own_rows = range(own_devices[0] * layout.device_rows, (own_devices[-1] + 1) * layout.device_rows)
    source = _stream(store, data, data.vocabulary, config, cursor, own_rows)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        queue = collections.deque(pool.submit(next, source) for _ in range(PREFETCH * layout.updates_a_launch))

        def send(count: int) -> tuple[Batch, list[Cursor]]:
            queue.extend(pool.submit(next, source) for _ in range(count))
            batches, cursors = zip(*(queue.popleft().result() for _ in range(count)), strict=True)
            return parallel.from_hosts(stack_batches(list(batches), layout), mesh), list(cursors)

        try:
            yield send
        finally:
            pool.shutdown(cancel_futures=True)


class Batches(Iterator[Batch]):
    """An endless iterator of batches, which `batches` makes.

    Attributes:
        position: Three integers that say which batch comes next, on any number of hosts. Pass them to `batches` to
            resume from that batch. The first is the epoch.
        vocabulary: The vocabulary that encoded the sentences. It is None if `batches` was given ids and no vocabulary.
    """

    def __init__(
        self, stream: Iterator[tuple[Batch, Cursor]], position: tuple[int, int, int], vocabulary: Vocabulary | None
    ) -> None:
        self._stream, self.position, self.vocabulary = stream, position, vocabulary

    def __next__(self) -> Batch:
        batch, self.position = next(self._stream)
        return batch


def batches(
    data: files.PathLike | Sentences,
    targets: Sentences | None = None,
    *,
    config: Config | None = None,
    vocabulary: Vocabulary | None = None,
    position: Sequence[int] = (0, 0, 0),
    host: int = 0,
    hosts: int = 1,
) -> Batches:
    """Shuffles pairs and packs them into rows, exactly as `train` does. It starts no JAX backend.

    Args:
        data: A work folder in which `prepare` or `train` has run, or a list of source sentences.
        targets: The translations of those sentences. A sentence is text, or ids that end with the end token.
        config: Gives `train.seed`, `train.batch_tokens`, `train.augment` and the rows' lengths. The default is the work
            folder's config, or the paper's settings if `data` is a list.
        vocabulary: Needed if the sentences are text, and for `train.augment`.
        position: The `position` of an earlier iterator, from which this one resumes.
        host: This host's number, from 0.
        hosts: How many hosts share each batch. If they cannot share its rows equally, rows of padding are added.

    Returns:
        An endless iterator of this host's rows, as NumPy arrays of shape [rows, length]. Every epoch has each
        pair once, unless the corpora have weights.

    Examples:
        >>> config = Config(data={"max_length": 8}, train={"batch_tokens": 8})
        >>> next(batches([[5, 6, 0], [7, 0]], [[8, 0], [9, 0]], config=config)).target.segments.tolist()
        [[1, 1, 2, 2, 0, 0, 0, 0]]
    """
    if not 0 <= host < hosts:
        raise ValueError(f"host must be from 0 to hosts - 1, not {host} of {hosts}")
    if len(position) != 3 or min(position) < 0:
        raise ValueError(f"position must be the three integers of an iterator's `position`, not {position!r}")
    prepared = None
    if isinstance(data, str | os.PathLike):
        if targets is not None:
            raise TypeError("with targets, data must be a list of source sentences, not one string")
        work = WorkFolder(data)
        config, prepared = config or work.stored_config(), Prepared(work.data)
        store, vocabulary = prepared.open_store(), prepared.vocabulary
        _require_room(config, prepared)
        config = fit_rows(config, prepared.report["train"])
    else:
        if targets is None:
            raise TypeError("a list of source sentences needs a list of targets")
        config = config or Config()
        store = _store_in_memory(*_ids(data, targets, vocabulary), config)
    rows = math.ceil(config.rows_per_update / hosts)
    cursor = Cursor(*map(int, position))
    stream = _stream(store, prepared, vocabulary, config, cursor, own_rows=range(host * rows, (host + 1) * rows))
    return Batches(stream, cursor, vocabulary)


def _require_room(config: Config, prepared: Prepared) -> None:
    for side, length in zip(("source", "target"), config.data.row_lengths, strict=True):
        if (longest := prepared.report["train"][side]["length_percentiles"]["100"]) > length:
            raise InputError(f"the config's rows have {length} tokens, but a prepared {side} sentence has {longest}")


def _ids(sources: Any, targets: Any, vocabulary: Vocabulary | None) -> tuple[Any, Any]:
    """Each side is text, or ids already."""
    if len(sources) != len(targets):
        raise InputError(f"there are {len(sources)} sources, but {len(targets)} targets")
    source_is_text, target_is_text = (any(isinstance(each, str) for each in side) for side in (sources, targets))
    if not (source_is_text or target_is_text):
        return sources, targets
    if vocabulary is None:
        raise TypeError("sentences that are text need a vocabulary; see t2t_jax.train_vocabulary")
    if target_is_text:  # A source's tag may choose the language code that its target begins with.
        targets = (
            vocabulary.encode_targets(targets, sources) if source_is_text else vocabulary.encode(targets, "target")
        )
    return vocabulary.encode(sources, "source") if source_is_text else sources, targets


def _store_in_memory(sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], config: Config) -> TokenStore:
    source_limit, target_limit = config.data.row_lengths
    pairs = [
        (s, t)
        for s, t in zip(sources, targets, strict=True)
        if 0 < len(s) <= source_limit and 0 < len(t) <= target_limit
    ]
    if not pairs:
        raise InputError(f"there is no pair with 1 to {source_limit} source and 1 to {target_limit} target tokens")
    if len(pairs) < len(sources):
        log.warning(
            "%d pairs are left out, because they are empty or beyond data.max_length", len(sources) - len(pairs)
        )
    return TokenStore.in_memory([source for source, _ in pairs], [target for _, target in pairs])
