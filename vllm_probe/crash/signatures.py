"""How each kind of failure is worded, in lower case. The first kind that matches wins.

The order puts a cause above the layers that report it: NCCL failing for want of memory is `oom`,
and its watchdog meeting an illegal access is `cuda`.
"""

SIGNATURES: list[tuple[str, list[str]]] = [
    (
        "hardware",
        [r"uncorrectable (?:ecc|nvlink)", r"fallen off the bus", r"hardware error", r"\bxid\b"],
    ),
    ("shm", [r"/dev/shm", r"bus error", r"sigbus", r"shared memory segment"]),
    ("kv_cache", [r"stored in kv cache", r"memory for the cache blocks", r"kv cache is needed"]),
    (
        "oom",
        [
            r"out of memory",
            r"outofmemory",
            r"memoryerror",
            r"alloc_failed",
            r"less than desired gpu memory",
            r"low on memory",
            r"can.?(?:no)?t allocate memory",
        ],
    ),
    ("nan", [r"\bnans?\b", r"not json compliant", r"not finite", r"non-finite"]),
    ("compile", [r"c compiler", r"out of resource", r"failed to compile", r"inductorerror"]),
    ("nccl", [r"nccl warn"]),
    ("cuda", [r"(?:cuda|hip) error:", r"\.cu:\d+"]),
    ("dataloader", [r"dataloader"]),
    ("nccl", [r"nccl", r"gloo"]),
    ("timeout", [r"timed out", r"timeouterror", r"no available shared memory broadcast"]),
    (
        "worker_died",
        [r"died", r"enginedeaderror", r"enginecore encountered an issue", r"segmentation fault"],
    ),
]
