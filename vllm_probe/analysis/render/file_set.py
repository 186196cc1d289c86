"""Replaces several files together, so that a failure leaves all of them as they were."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.render.output import deliver


def deliver_all(drafts: Sequence[Path], outputs: Sequence[Path]) -> None:
    """What went to a pipe or a device cannot be taken back."""
    copies: dict[Path, Path] = {}
    try:
        with ExitStack() as folders, ExitStack() as undo:
            for draft, output in zip(drafts, outputs, strict=True):
                if output.exists() and not output.is_file():
                    deliver(draft, output)
                    continue
                beside = TemporaryDirectory(prefix=".vllm-probe-", dir=output.resolve().parent)
                copies[output] = Path(folders.enter_context(beside), "draft")
                shutil.copyfile(draft, copies[output])
            for output, copy in copies.items():
                if (target := output.resolve()).exists():
                    shutil.copymode(target, copy)
                    undo.callback(target.replace(copy.with_name("earlier")).replace, target)
                else:
                    undo.callback(target.unlink, missing_ok=True)
                copy.replace(target)
            undo.pop_all()
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from error
