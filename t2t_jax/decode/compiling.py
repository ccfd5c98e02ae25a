"""Compiles programs in the background and side by side, from a kept trace where there is one."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
from jax import export

import t2t_jax
from t2t_jax.base import kept_traces
from t2t_jax.decode.network import Network
from t2t_jax.devices import parallel
from t2t_jax.devices.hardware import search_compiler_options, usable_cores

Program = Callable[..., Any]  # from (settings, network, *rows) to arrays; it is compiled for each value of `settings`
_COMPILERS = concurrent.futures.ThreadPoolExecutor(usable_cores())
# Read now, since the files may be changed while a long run goes on with the code that it has loaded.
_SOURCE = kept_traces.digest(b"".join(map(Path.read_bytes, sorted(Path(t2t_jax.__file__).parent.rglob("*.py")))))


class Compiled:
    """A program that starts to compile in the background. Calling it with its rows waits for that.

    Args:
        program: What to compile.
        settings: Its first argument.
        network: Its second.
        rows: The others, or their shapes. They are split over the network's devices.
    """

    def __init__(self, program: Program, settings: Hashable, network: Network, *rows: Any) -> None:
        leaves, structure = jax.tree.flatten((network, *rows))
        self._weights = jax.tree.leaves(network)
        types = tuple((x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in leaves)
        self._compiling = _start_compiling(program, settings, structure, types)

    def executable(self) -> jax.stages.Compiled:
        if isinstance(self._compiling.exception(), jax.errors.JaxRuntimeError):  # Memory may be free another time.
            _start_compiling.cache_clear()
        return self._compiling.result()

    def __call__(self, *rows: Any) -> Any:
        with parallel.outside_callers_mesh():
            return self.executable()(*self._weights, *jax.tree.leaves(rows))


@functools.lru_cache(maxsize=256)
def _start_compiling(
    program: Program, settings: Hashable, structure: Any, types: tuple
) -> concurrent.futures.Future[jax.stages.Compiled]:
    return _COMPILERS.submit(_compile, program, settings, structure, types)


def _compile(program: Program, settings: Hashable, structure: Any, types: tuple) -> jax.stages.Compiled:
    network, *rows = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*each) for each in types])
    mesh = network.mesh
    whole, split = parallel.replicated(mesh), jax.NamedSharding(mesh, parallel.ROWS)
    shapes = [x.update(sharding=to) for tree, to in ((network, whole), (rows, split)) for x in jax.tree.leaves(tree)]

    def run(*leaves: Any) -> Any:
        return program(settings, *jax.tree.unflatten(structure, leaves))

    if kept_traces.are_kept() and not network.is_custom:
        traced = functools.partial(export.export(jax.jit(run)), *shapes)
        kept = kept_traces.read_or_make(_trace_key(program, settings, network, rows), lambda: traced().serialize())
        run = functools.partial(export.deserialize(kept).call)  # which, unlike a method, can be given a name
    run.__name__ = program.__name__  # for profiles and the cache's files
    lowered = jax.jit(run, out_shardings=split).lower(*shapes)
    return lowered.compile(search_compiler_options(mesh.devices[0]))


def _trace_key(program: Program, settings: Hashable, network: Network, rows: list[Any]) -> str:
    """All that a trace depends on."""
    members = [(m.model.config, m.model.vocab_size, m.cache_dtype, m.params, m.matrices) for m in network.members]
    devices = [device.device_kind for device in network.mesh.devices]
    code = _SOURCE, jax.__version__, jaxlib.__version__, flax.__version__, program.__name__
    environment = sorted(item for item in os.environ.items() if item[0].startswith("JAX_"))
    return repr((code, environment, settings, members, network.absent_ids, rows, devices))
