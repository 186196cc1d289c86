"""How a log's lines show that something failed. crash/causes/ says what the failure was."""

import re

TRACEBACK = re.compile(r"(?:\+ Exception Group )?Traceback \(most recent call last\):$")
CHAIN = re.compile(r"[ |]*(?:During handling of the above|The above exception was)")
EXCEPTION = re.compile(
    r"(?: *\| )?((?:[A-Za-z_]\w*\.)*_?[A-Z]\w*(?:\(\w+\))?|(?:\w+\.)+\w+)(?:: ?(.*))?$"
)
NAMED_ERROR = re.compile(
    r"[\w.]*(?:Error|Exception|OutOfResources)(?:\(\w+\))?[:(]|[\w.]*[a-z]Error$"
)
# An error whose message holds another error, perhaps far below.
WRAPPER = re.compile(r"TorchScript interpreter|Ray\w+Error|Actor\w+Error|in DataLoader|raised:$")
# What a process prints next, which is no part of the message before it.
OTHER_OUTPUT = re.compile(
    r"\S+\.py:\d+: \w*Warning|(?:INFO|WARNING|ERROR|DEBUG)\b|Dumping |Exception ignored|\*\*\* "
    r"|.{0,80}\d%(?:\|| Completed)|\[?\d{4}-\d\d-\d\d[ T]|\[?[IWE]\d{4} |```"
    r"|\S{0,80} ?\S{0,80}[$#] "
    r"|Process \S+:$|(?:srun|slurmstepd): "
)

FATAL_HEADING = re.compile(
    r"WorkerProc (?:hit an exception|failed|init)"
    r"|EngineCore (?:encountered a fatal|failed|hit an exception)"
    r"|Exception in worker |Error executing method|Engine background task failed"
    r"|output_handler failed|Scheduler hit an exception|^Process \S+:$|Invocation of wake_up"
)
ENGINE_LOGGER = re.compile(r"(?:core|executor)\.py:")
HARMLESS_HEADING = re.compile(
    r"Exception ignored|Exception in (?:ASGI|thread|callback)|never retrieved|Logging error|atexit"
    r"|was found but failed to import"
)
# The engine has handed a worker's error to the client that asked, such as for a LoRA adapter.
# A model that does not wake serves nobody, so that one counts as a failure.
ANSWERED = re.compile(r"Invocation of (?!wake_up)\w+ method failed")
IMPORT_FAILED = re.compile(
    r"Error in (?:inspecting|loading) model architecture|Failed to load plugin"
    r"|.{0,20}Error raised in subprocess|Failed to import from vllm\._\w+ with (?P<error>.+)"
)
ENGINE_GONE = re.compile(r"EngineDeadError|(?:Engine core|WorkerProc) initialization failed")
STEP_FRAME = re.compile(r"execute_model|sample_tokens|run_engine_(?:loop|core)|run_mp_engine")
OUTERMOST_FRAME = re.compile(r"<module>|_run_module_as_main|_bootstrap|main")
# What Python calls as it exits, and a process as it stops.
EXIT_FRAME = re.compile(r"_exitfunc|_exit_function|_run_finalizers|__del__|_python_exit")
STOP_FRAME = re.compile(r"_?(?:shutdown|cleanup|destroy)\w*")
REQUEST_FRAME = re.compile(r"/(?:starlette|fastapi|uvicorn/protocols)/|entrypoints/.*serving")

# Single lines that mean a failure, at whatever level they were logged.
DEATH = re.compile(
    r"(?:\[shutdown\] )?(?:Worker proc \S+|RayWorkerProc rank=\S+|Engine core proc(?:ess)? \S+)"
    r" died unexpectedly|Worker \S+ pid \d+ died, exit code|\[shutdown\] .{0,20}engine core exited"
    r"|A worker died or was killed|The node with node id.{0,300}marked dead"
)
# The same, from code that has no logger: the runtime, the driver, the kernel and the shell.
NATIVE = re.compile(
    r"Fatal Python error: |\*\*\* SIG(?:SEGV|BUS|ABRT|ILL|FPE) received|!+ Segfault encountered"
    r"|Memory access fault by GPU|HW Exception by GPU| *what\(\): |.{0,120}HSA_STATUS_ERROR"
    r"|\S+\.cuh?:\d+: .{0,400}Assertion .{0,400}failed|.{0,80}NVRM: Xid|LLVM ERROR: "
    r"|.{0,80}[Oo]ut of memory: Killed process|.{0,80}Reason: +OOMKilled"
    r"|Failed: Cuda error |CUDA error \(|.{0,80}symbol lookup error: "
    r"|(?:\S+: line \d+: +\d+ |\[\d+\][+-]? +(?:\d+ )?)?"
    r"(?:Segmentation fault|Bus error|Aborted|Illegal instruction|Killed)(?: +\(core dumped\)|$|  )"
)
# A scheduler, or a service manager, says that it ended the server.
ENDED_FROM_OUTSIDE = re.compile(
    r".{0,80}CANCELLED AT \S+ DUE TO |.{0,80}Detected \d+ oom.kill event|=>> PBS: job killed"
    r"|TERM_(?:RUNLIMIT|MEMLIMIT|PREEMPT)|srun: error: .{0,100}: (?:Out Of Memory|Killed)"
    r"|.{0,200}(?:Main process exited, code=killed, status=9|Failed with result 'oom-kill')"
    r"|.{0,200}(?:failed (?:liveness|startup) probe, will be|The node was low on resource)"
    r"|.{0,80}(?:exited with code|Exit Code:) +137\b"
)
# The command could not be run, or it refused its arguments.
NOT_STARTED = re.compile(
    r"(?:vllm(?: serve)?|\w+\.py): error: |docker: Error response from daemon"
    r"|(?:\S+: ){0,3}(?:line \d+: )?(?:exec: |failed to run command )?"
    r"(?:\S{0,300}\bvllm\W?: (?:(?:command )?not found|No such file)|command not found: vllm)"
    r"|\S*python[\d.]*: (?:No module named|Error while finding module)|exec \S+: exec format error"
    r"|ERROR: +\[Errno \d+\] (?:error while attempting to bind|Address already in use)"
)
ENGINE_ERROR = re.compile(
    r"Engine iteration timed out|.{0,120}(?:Watchdog caught|watchdog thread terminated)"
    r"|Watchdog timeout|MQLLMEngine is already dead|TimeoutError: RPC call to"
)
