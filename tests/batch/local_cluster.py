"""A Ray cluster of two nodes with one core each, on the loopback address."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
# In a process of its own, as Ray reads its settings when it is imported.
_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, object_store_memory=100 * 2**20, node_ip_address="127.0.0.1", include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


class LocalCluster(NamedTuple):
    address: str
    environment: dict
    """For whatever connects to it."""
    session: int

    def workers(self):
        """The ids of the processes that hold a model."""
        listing = subprocess.check_output(["ps", "-ww", "-s", str(self.session), "-o", "pid=,args="], text=True)
        return [int(pid) for pid, name, *_ in map(str.split, listing.splitlines()) if name.startswith("ray::MapWorker")]


@contextlib.contextmanager
def local_cluster():
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        # Without this file, a head asks the clouds' metadata services where it runs, even with its reports off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": folder,
            "PYTHONPATH": str(ROOT),
            "JAX_PLATFORMS": "cpu",
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to the loopback address.
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        nodes = subprocess.Popen([sys.executable, "-c", _NODES], env=environment, start_new_session=True, **pipes)
        try:
            address = nodes.stdout.readline().strip()
            assert address.startswith("127.0.0.1:"), "the cluster did not start"
            yield LocalCluster(address, environment, nodes.pid)
        finally:  # `ray stop` would end every Ray process of the machine.
            with contextlib.suppress(subprocess.TimeoutExpired):
                nodes.communicate(timeout=60)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(nodes.pid, signal.SIGKILL)
