"""A batch of solves, and a lasso on sharded rows, over the devices of several hosts.

Run it on every host, with the address of the first, their number, the host's own index from zero,
and a file for the results:

    python examples/many_hosts.py 127.0.0.1:9000 2 0 results.npz

Under Slurm, Open MPI or Kubernetes, `jax.distributed.initialize()` needs no arguments.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jopt


def kepler(anomaly, eccentricity):
    return jopt.root(lambda E: E - eccentricity * jnp.sin(E) - anomaly, anomaly)


def solve(mesh):
    # Every host passes the whole batch, such as one memory-mapped file, and reads only its shard.
    anomalies = np.linspace(0.1, 3, 10_001)
    orbits = jopt.batched(kepler, (0, None), chunk_size=4096, mesh=mesh)(anomalies, 0.5).check()

    rng = np.random.default_rng(0)
    X = rng.normal(size=(1024 * 3, 8))
    y = 2 * X[:, 0] - X[:, 5] + rng.normal(size=len(X))
    by_rows = NamedSharding(mesh, PartitionSpec("devices"))
    X, y = (jax.make_array_from_callback(a.shape, by_rows, a.__getitem__) for a in (X, y))
    return {"orbits": orbits.x, "coef": np.asarray(jopt.lasso(X, y, 0.1).check().coef)}


if __name__ == "__main__":
    address, hosts, index, path = sys.argv[1:]
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(address, int(hosts), int(index), coordinator_bind_address=address)
    np.savez(path, **solve(jax.make_mesh((jax.device_count(),), ("devices",))))
