"""A real Ray cluster of two nodes, which talks to nothing but the loopback address. Run, this file is it."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from typing import NamedTuple

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its own address by aiming a socket at a public one
    "RAY_AUTH_MODE": "token",
}
# Lost nodes are noticed in seconds, and not in half a minute.
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 5}


class Running(NamedTuple):
    address: str
    environment: dict
    process: subprocess.Popen

    def tell(self, command):
        print(command, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"


@contextlib.contextmanager
def two_nodes():
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # its sockets' paths must be short
        environment = os.environ | PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_TMPDIR": folder}
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-P", __file__], env=environment, text=True, **pipes) as process:
            yield Running(process.stdout.readline().strip(), environment, process)


def main():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with no dashboard and no statistics, this process would ask the clouds' metadata addresses where it is.
    assert Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None
    local = {"node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = Cluster(
        True,
        head_node_args=local | {"no_monitor": True, "_system_config": QUICK | {"enable_metrics_collection": False}},
    )
    try:
        second = cluster.add_node(**local)
        print(cluster.address, flush=True)
        for command in sys.stdin:
            if command == "kill the second node\n":
                cluster.remove_node(second, allow_graceful=False)
            else:
                second = cluster.add_node(**local)
            print("done", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
