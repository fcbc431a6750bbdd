"""Two Ray nodes with a pretend GPU each, and a temporary folder each. Prints the address, then obeys its input.

Run it only with the variables of test_ray.py, which keep Ray on loopback.
"""

import os
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

NODE = {"node_ip_address": "127.0.0.1", "resources": {"TPU": 0}, "num_cpus": 1, "num_gpus": 1}
NODE |= {"object_store_memory": 200 << 20}
# By default, Ray takes over ten seconds to notice that a node is gone.
HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
HEAD = {"include_dashboard": False, "_system_config": HEALTH_CHECKS}

cluster, nodes = Cluster(), []
try:
    for index in range(2):
        (folder := Path(sys.argv[1], f"node{index}")).mkdir()
        os.environ["TMPDIR"] = str(folder)
        nodes.append(cluster.add_node(**NODE, **({} if index else HEAD)))
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(nodes.pop(), allow_graceful=False)
finally:
    cluster.shutdown()
