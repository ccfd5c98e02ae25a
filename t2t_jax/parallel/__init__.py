"""Devices and hosts."""

from t2t_jax.parallel.mesh import (
    AXIS,
    REPLICATED,
    ROWS,
    describe_devices,
    from_hosts,
    make_mesh,
    replicated,
    state_shardings,
    to_host,
    with_shardings,
)
from t2t_jax.parallel.messages import gather, on_first_host

__all__ = [
    "AXIS",
    "REPLICATED",
    "ROWS",
    "describe_devices",
    "from_hosts",
    "gather",
    "make_mesh",
    "on_first_host",
    "replicated",
    "state_shardings",
    "to_host",
    "with_shardings",
]
