import gc
import os

import jax
import pytest

from reference_problems.nist import DATA

# Compilation is nearly all of the suite's time. The benchmarks run with XLA's defaults.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
# Tracing makes many short-lived objects, and frequent collections would rescan all the rest.
gc.set_threshold(100_000, 50, 100)


@pytest.fixture
def data():
    if not DATA.is_dir():
        pytest.skip("reference data is absent; set JOPT_DATA to its directory")
    return DATA


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Thousands of live executables would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
