"""How each kind of failure is worded, in lower case. The first entry that matches wins.

The order puts a cause above the layers that report it: NCCL failing for want of memory is `oom`,
and its watchdog meeting an illegal access is `cuda`. A kind comes again further down with wordings
that count only when nothing more definite is there. Every gap is bounded, to keep matching linear.

The text has lost its advice and its paths by now. Of a path, only these are left: `dev_shm`,
`shm_segment` for a file that a library keeps there, `gloo`, and a native source's `name.cu:12`.
"""

SIGNATURES: list[tuple[str, str]] = [
    # These Xids are a kernel's own fault, not the card's.
    ("cuda", r"xid(?: \([^)]{0,40}\))?:? (?:13|31|43)\b"),
    (
        "hardware",
        r"""s?xid(?: \([^)]{0,40}\)| errors?| code)?:? \d
        |uncorrect(?:able|ed).{0,20}(?:ecc|nvlink|memory|hardware|error)|\becc (?:error|failure)
        |ecc_?uncorrectable|nvlink_?uncorrectable|double.bit (?:ecc|error)
        |row.remap\w* (?:fail|pend)
        |fallen off the bus|gpu.?is.?lost|gpu (?:has been |was )?lost|hardware (?:error|failure)
        |reset.?required|requires (?:a )?reset|marked for reset|gpu reset|gpu hang|hw exception
        |gsp (?:rpc )?timeout|rminitadapter failed|nvlink.{0,20}(?:error|fatal|is down)
        |(?:unable|failed) to (?:determine|get) (?:the )?device handle|cudaerrorcontained
        |all links are inactive|gpu.{0,20}(?:is unhealthy|overheat)|inforom is corrupt
        |hardware stack error|machine check|pcie bus error|thermal (?:shutdown|violation)
        |amdgpu.{0,60}(?:ring \S{1,30} timeout|ras error)|ue_count|hbm.{0,20}error""",
    ),
    (
        "shm",
        r"""bus error|sigbus|signal:? 7\b|(?:exit ?code|code|status):? ?(?:-7|135)\b
        |shm_segment|shared memory (?:segment|object|file)|(?:ncclshm|shm_?)open|shmutils\.cc
        |(?:out of|insufficient|not enough|unable to allocate|failed to (?:allocate|create))
         [ ]shared.memory(?!.{0,80}(?:kernel|block|hardware limit))
        |dev_shm.{0,120}(?:no space|too small|full\b|insufficient|not enough|only \d)
        |(?:no space|insufficient|not enough|failed to extend|too small|exceeds).{0,120}dev_shm
        |shm\S{0,10} .{0,40}no space left""",
    ),
    (
        "kv_cache",
        r"""stored in (?:the )?kv.?cache|memory for the cache blocks|kv.?cache is needed
        |no free (?:\w+ )?blocks|free blocks from the pool|nofreeblocks|cannot auto-fit
        |(?:insufficient|not enough|no|lack of|out of|none for the) (?:available |free |cpu )?
         (?:kv.?(?:cache )?(?:memory|space|blocks)|swap space)
        |(?:none|no room|no \w{0,8} ?memory(?: left)?|available) for (?:the )?kv.?cache
        |kv.?cache (?:pool |size )?is (?:full|too small|exhausted|insufficient)
        |(?:exceeds|larger than) (?:the )?available (?:mamba|kv).?cache|no usable cache memory
        |(?:prefill|decode) out of memory
        |allocate (?:memory|buffer|blocks) for (?:the )?kv.?cache""",
    ),
    # Pinning memory for InfiniBand fails with ENOMEM when the memlock limit is low.
    ("nccl", r"ibv_(?:reg_mr|create_[cq][qp])\w* failed"),
    (
        "oom",
        r"""out.?of.?(?:device.|host.|gpu.)?memory|(?<![a-z])memoryerror|arraymemoryerror|bad_alloc
        |(?<![\w-])oom(?![\w-])|oom.?kill|alloc(?:ation)?_failed|errormemoryallocation
        |(?:can.?t|can ?not|could not|unable to|failed to) allocate
         .{0,40}(?:memory|bytes|\d ?[kmgt]i?b\b)
        |(?:not enough|insufficient|no enough) (?:\w+ ){0,2}memory|memory.allocation.fail
        |(?:free|available) memory on .{0,120}is less than|running low on memory|enomem\b
        |exceed the desired gpu memory|higher than the total available device memory
        |resource.?exhausted|status_error_out_of_resources|memory (?:cgroup|limit) (?:exceed|is too)
        |hugetlb limit is too small|(?:cuda|hip)malloc\w* fail|failed to cuda (?:host )?[cm]?alloc
        |too large swap space|paging file is too small|failed to apply for memory
        |no memory available
        |allocation (?:on device|of \d.{0,30}(?:failed|exceeds))|memory (?:is )?exhausted
        |(?:exceed(?:s|ed)|more than) (?:the )?(?:available|allowed|free) (?:\w+ )?memory""",
    ),
    # Its message warns that a longer context may give NaNs.
    ("other", r"greater than the derived max_model_len"),
    (
        "nan",
        r"""(?<![\w.-])nans?(?![\w-]|\.\w)|nanerror|naninf|non.?finite|not finite|json compliant
        |(?:loss|gradients?|norm|logits?)\b.{0,40}(?<![\w-])inf(?:s|inite|inity)?\b(?! loop)
        |(?:infinite|\binf) (?:loss|gradient|values?)|contains? (?:either )?.?inf(?:s|inity)?\b
        |float infinity to integer|loss scale.{0,30}minimum|minimum loss scale""",
    ),
    (
        "cuda",
        r"""illegal (?:memory access|address|instruction was)|device.side assert|misaligned address
        |unspecified launch failure|(?<!unhandled )(?:cuda|hip|musa) (?:\w+ )?error ?(?::|\d|at\b)
        |memory access fault|hsa_status_error|triton error \[|\.cuh?:\d+.{0,200}assertion
        |block: \[\d+,\d+,\d+\], thread|cu(?:blas|dnn|solver|sparse|fft|rand)_(?:status|internal)
        |(?:hipblas|rocblas|miopen)\w{0,4}status|(?<!unhandled)cuda_?error_?[a-z]{4}
        |hiperror[a-z]{4}""",
    ),
    (
        "compile",
        r"""backendcompilerfailed|inductorerror|loweringexception|compil(?:ation|e|er)error
        |torch\._(?:dynamo|inductor)\.exc|torchdynamo\w*(?:error|exception)|torchruntimeerror
        |constraintviolation|constraints violated|guardondatadependent|recompil\w*.?limit
        |^unsupported: |dynamo (?:failed|does not|cannot)|graph break|backend=.{1,30} raised
        |outofresources|out of resource: |passmanager::run|ptxas|nvcc (?:fatal|fail|not found)
        |nvrtc.{0,20}(?:error|fail)|llvm error|no valid triton configs|novalidchoices
        |(?:failed|unable) to (?:\w+ )?compile|compil(?:ation|e) (?:fail|error|terminated)
        |(?:find|no|working|invalid) (?:c|c\+\+|cxx|cuda|host) ?compiler|find nvcc|nvcc: not found
        |ninja(?::| build| is required)|error building extension|errors? detected in the compilation
        |\b(?:gcc|g\+\+|cc|c\+\+|clang|nvcc|hipcc|ninja)'.{0,1500}non-zero exit|-lcuda
        |(?:directory|denied): '\W?(?:nvcc|ninja|gcc)'|unsupported gpu architecture
        |\.(?:h|hpp|cuh): no such file|cannot find -l|ld returned \d|cannot found!
        |no fake impl|failed to legalize|compiletimeassertion|jit.{0,20}(?:build|compil\w+) fail""",
    ),
    # A library that will not load names whatever it is about, and is none of those failures.
    (
        "other",
        r"""undefined symbol|no module named|cannot import name|cannot open shared object
        |modulenotfounderror|importerror|not compiled with cuda""",
    ),
    ("worker_died", r"marked (?:as )?dead"),
    ("dataloader", r"data.?loader(?:.s)? (?:worker|timed out|error|fail)|pin memory thread"),
    (
        "nccl",
        r"""[nrhx]ccl\W{0,2}(?:\w+ ){0,2}(?:error|warn|fail|time ?out|timed out|abort|watchdog)
        |nccl(?:system|internal|remote|unhandled|invalid|comm)|worknccl|processgroup(?:nccl|gloo)
        |\bgloo(?! backend| is| does|\))|dist(?:backend|network|store)?error|collective operation
        |tcpstore|(?:client|server) socket (?:has|cannot)|monitoredbarrier|watchdog got stuck
        |rendezvous\w*error|waiting for clients|store based barrier|duplicate gpu detected
        |nvshmem.{0,40}(?:fail|error)|deepep.{0,20}(?:timeout|error)|mismatch between collectives
        |all.?reduce.{0,30}(?:fail|timed out)|connection closed by (?:remote )?peer
        |unhandled (?:system|cuda) error|\boneccl: """,
    ),
    (
        "cuda",
        r"""acceleratorerror|\bcuda\w{0,7}:? (?:\w+ ){0,2}(?:error|fail|exception)
        |cuda unknown error
        |(?:cudnn|cublas|cutlass|rocblas|miopen|hipblas)\w{0,2}.{0,12}(?:error|fail)
        |no kernel image|invalid device (?:function|ordinal)|no (?:cuda|hip) gpus|no nvidia driver
        |driver.{0,30}(?:insufficient|too old)|re-initialize cuda|cudagetdevicecount
        |stream is capturing|during (?:cuda graph |stream )?capture|unsupported toolchain
        |too many resources requested|cudacachingallocator\.cpp
        |nvml_?error|failed to initialize nvml
        |valid cudnn algorithm|unable to find an engine|ur_result_error|aicore (?:error|exception)
        |acl (?:\w+ ){0,3}failed|system not yet initialized|forward compatibility was attempted
        |busy or unavailable|(?:cuda|gpu)s? (?:is |are )?(?:not |un)available|no cuda-capable device
        |driver.{0,20}version mismatch|invalid (?:configuration argument|resource handle)
        |context is destroyed|kernel image is invalid|kernel launch fail|peer access is not
        |(?:cuda|hip) ?graphs? (?:capture |replay )?fail|capture cuda graph failed""",
    ),
    (
        "hang",
        r"""hang(?:ing)? detected|detected (?:a )?hang|(?:is|was) hanging|\bhangerror
        |^hang: |\bhung\b(?! up)
        |deadlock|(?:is|got|was|appears) stuck
        |no progress|had not finished after""",
    ),
    (
        "timeout",
        r"""timed.?out|time-?out(?:error|exception|expired)|deadline.?exceeded|no heartbeat
        |(?<![\w-])timeout(?![\w=-]| (?:must|should|is not|not|value|argument|parameter))
        |shared memory broadcast block|no available block found in|within \d+ seconds
        |(?:read|connect|pool)timeout""",
    ),
    (
        "worker_died",
        r"""\bdied\b|(?:is|already|was|engine) dead\b|(?:dead|died|crashed)error|rayactorerror
        |actorunavailable|enginecore encountered an issue|engine loop (?:is not running|has died)
        |background loop (?:has errored|is stopped)|(?:exit|terminat)\w+ (?:unexpectedly|abruptly)
        |unexpectedly (?:exit|terminat)|brokenprocesspool|childfailederror|processexitedexception
        |segmentation fault|segfault|core dumped|fatal python error|sig(?:segv|kill|abrt|ill|fpe)\b
        |(?:killed by|terminated (?:by|with)|received fatal) signal|(?:was|been|got) killed
        |^killed$|\d killed\b|(?:exit ?code|status):? ?(?:-\d|13[2-9]\b)|illegal instruction
        |failed core proc\(s\): \{[^}]{0,200}-\d|double free or corruption
        |(?:worker|process|engine|raylet)\b.{0,40}(?:crashed|exited with|(?:is|was) terminated)
        |workers? (?:has|have) failed|lost connection to (?:the )?(?:worker|engine)""",
    ),
    ("nccl", r"\b[nr]ccl\b.{0,60}(?:error|fail|abort)|(?:\berror|fail).{0,60}\b[nr]ccl\b"),
    ("dataloader", r"data.?loader"),
]
