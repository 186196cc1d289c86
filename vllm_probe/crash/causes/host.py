"""The host's ports, disks and limits."""

from vllm_probe.crash.causes.cause import Causes
from vllm_probe.crash.stages import BEFORE_SERVING

CAUSES = Causes()
CAUSES.add(
    "rendezvous_port_taken",
    "The port on which the workers meet is taken.",
    r"""(EADDRINUSE|DistNetworkError|server socket|ZMQError).{0,300}address already in use""",
    "Stop the processes of an earlier vLLM that are still running. To run several on one host, "
    "give each its own VLLM_PORT, and do not start them at the same moment.",
)
CAUSES.add(
    "port_taken",
    "Another process holds the port.",
    r"""address already in use|port is already allocated""",
    "Stop that process, which `ss -ltnp` shows, or choose another --port{port:now}.",
)
CAUSES.add(
    "port_variable",
    "VLLM_PORT does not hold a port. Kubernetes sets it to a URL if a Service is called vllm.",
    r"""VLLM_PORT .{0,80}(URI|valid integer)|invalid literal for int\(\) with base 10: 'tcp://""",
    "Rename the Service, or set `enableServiceLinks: false` in the pod.",
)
CAUSES.add(
    "address_not_local",
    "The server was told to listen on an address that this host does not have.",
    r"""cannot assign requested address|gaierror""",
    "Use --host 0.0.0.0, or an address from `ip addr`. The same holds for VLLM_HOST_IP.",
    kind="other",
    stages=BEFORE_SERVING,
    frame=r"server_socket|setup_server|zmq|uvicorn|get_open_port",
)
CAUSES.add(
    "socket_path_too_long",
    "The path of a local socket is longer than the system allows.",
    r"""ipc path .{0,400}longer than|AF_UNIX path (too long|length)""",
    "Set TMPDIR, and with Ray also RAY_TMPDIR, to a short path such as /tmp.",
)
CAUSES.add_kind(
    "shared_memory_too_small",
    "/dev/shm is too small.",
    "Give it more room: `--shm-size 16g` or `--ipc=host` with Docker, and an emptyDir with "
    "`medium: Memory` on Kubernetes. A bus error can also be a mapped file that shrank.",
    kind="shm",
)
CAUSES.add(
    "disk_full",
    "A disk is full.",
    r"""no space left on device|disk quota exceeded|not enough free disk space""",
    "Free space on it (`df -h`), or point the cache at a larger volume: HF_HOME for downloads, and "
    "VLLM_CACHE_ROOT and TMPDIR for compiled code.",
)
CAUSES.add(
    "not_writable",
    "The server's user may not use a file or folder that it needs.",
    r"""(permission denied|read-only file system): '(?P<path>[^']{1,300})'
    permission denied|read-only file system|PermissionError at""",
    "Give that user access to {path}.",
    "For a cache, mount a writable volume, and point HOME, HF_HOME and VLLM_CACHE_ROOT at it.",
    kind="other",
)
CAUSES.add(
    "process_limit",
    "A limit on open files or threads was reached.",
    r"""too many open files|can't start new thread|thread creation failed|pthread_create failed""",
    "Raise `ulimit -n` and `ulimit -u`, or the container's limit on pids.",
)
