"""Failures between ranks and between nodes."""

from vllm_probe.crash.causes.advice import EVERY_NODE, INTERFACE, NO_PEER_TO_PEER
from vllm_probe.crash.causes.cause import Causes
from vllm_probe.crash.stages import BEFORE_SERVING

CAUSES = Causes()
CAUSES.add(
    "ray_unreachable",
    "The Ray cluster could not be reached.",
    r"""could not find any running ray|failed to connect to (the )?gcs|unable to connect to gcs
    version mismatch: the cluster was started with""",
    "Start Ray on every node, with the same versions of Ray and Python, and check RAY_ADDRESS with "
    "`ray status`.",
)
CAUSES.add(
    "node_addresses",
    "The nodes do not each have an address of their own.",
    r"""every node should have a unique ip""",
    "Set VLLM_HOST_IP on each node to its own address, the one that Ray shows for it.",
)
CAUSES.add(
    "nodes_disagree",
    "The nodes of a data-parallel server were started with settings that do not fit together.",
    r"""configuration mismatch detected for engine|must (not )?use --headless""",
    "Start every node with the same vLLM and the same flags, except those that give its place, and "
    "change what the message names.",
)
CAUSES.add(
    "no_front_end",
    "An engine got no answer from the API server that it should belong to.",
    r"""did not receive response from front-end process""",
    "On a headless node, check that --data-parallel-address and its port are the first node's.",
    EVERY_NODE,
    "On one node, look for what kept the API server busy, such as loading a processor.",
)
CAUSES.add(
    "ranks_share_a_gpu",
    "Two ranks were given the same GPU.",
    r"""duplicate gpu detected""",
    "Check CUDA_VISIBLE_DEVICES, and lower --tensor-parallel-size{tensor_parallel_size:now} to the "
    "number of whole GPUs. MIG instances cannot be joined.",
)
CAUSES.add(
    "locked_memory_limit",
    "InfiniBand could not pin memory.",
    r"""ibv_(reg_mr|create_[cq][qp])\w* failed""",
    "Lift the limit on locked memory: `ulimit -l unlimited`, or `--ulimit memlock=-1 --cap-add "
    "IPC_LOCK` with Docker. NCCL_IB_DISABLE=1 does without InfiniBand.",
)
CAUSES.add(
    "peer_to_peer",
    "Copies between the GPUs do not work.",
    r"""peer access is not supported|peer mapping resources|custom_all_reduce\.cuh""",
    NO_PEER_TO_PEER,
)
CAUSES.add(
    "nodes_cannot_connect",
    "The ranks could not connect to each other.",
    r"""connectFullMesh|client socket has (timed out|failed)|waiting for clients|no route to host
    unable to find (address|interface) for|no socket interface found|network is unreachable
    socketStartConnect|socketPollConnect|store based barrier|DistStoreError""",
    EVERY_NODE,
    INTERFACE,
    stages=BEFORE_SERVING,
)
CAUSES.add(
    "collective_timeout",
    "A rank waited too long for the others in a collective.",
    r"""collective operation timeout|watchdog got stuck""",
    "Look in the other ranks' and nodes' logs for one that failed or was stuck just before.",
    NO_PEER_TO_PEER,
)
CAUSES.add(
    "nccl_setup",
    "NCCL could not set up the links between the GPUs.",
    r"""unhandled (system|cuda) error|nccl(System|Internal|UnhandledCuda)Error
    nccl error: (internal|invalid)""",
    "In a container, first give /dev/shm more room: `--ipc=host` or `--shm-size 16g`.",
    "Run it again with NCCL_DEBUG=WARN, and give that log to `vllm-probe explain`: NCCL then says "
    "why.",
    NO_PEER_TO_PEER,
    INTERFACE,
    stages=BEFORE_SERVING,
)
CAUSES.add_kind(
    "collective_failed",
    "Communication between the ranks failed.",
    "Look at the other ranks and nodes first: a collective fails when a peer dies or is late.",
    "Test the links with `vllm-probe nccl-check`, and run again with NCCL_DEBUG=INFO.",
    kind="nccl",
)
