"""Whether Dynamo is tracing the caller. Call it as `dynamo.tracing()`: it rebinds itself."""

import sys
from collections.abc import Callable


def _find_torch_test() -> bool:
    """Dynamo folds torch's own test to True, and so never traces past it into the probe."""
    global tracing
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    # The second is its name before torch 2.3.
    test = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None) or getattr(
        getattr(torch, "_utils", None), "is_compiling", None
    )
    if test is None:
        return False
    if test():
        return True
    tracing = test
    return False


tracing: Callable[[], bool] = _find_torch_test
