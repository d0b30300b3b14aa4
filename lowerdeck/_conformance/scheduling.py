"""Spreads batches over an Executor: local processes, or a Dask cluster."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager

from ..core.graph import InvalidInput, Unsupported
from .batch import Outcome, Settings, run_batch
from .cases import Case

# Compile time grows faster than the graph beyond this, and a failure costs more to bisect.
BATCH_TESTS = 32
_BATCH_BYTES = 64 << 20
_CONNECT_SECONDS = 30

OpenExecutor = Callable[[], AbstractContextManager[Executor]]


def local_processes(jobs: int) -> Executor:
    # Forking would copy the threads of IREE and of the progress bar in mid-step.
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _end_with_parent)


def _end_with_parent() -> None:
    """A pool's workers would wait for work for ever once a signal has killed their parent."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def dask_cluster(address: str) -> Iterator[Executor]:
    """Workers need lowerdeck, and the suite at the same path."""
    try:
        from distributed import Client
    except ImportError:
        raise Unsupported("--scheduler needs Dask: pip install distributed") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot reach the Dask scheduler at {address}: {error}") from None
    with client, client.get_executor(pure=False) as executor:
        yield executor


def batches(cases: Sequence[Case]) -> Iterator[list[Case]]:
    batch: list[Case] = []
    size = 0
    for case in cases:
        batch.append(case)
        size += sum(path.stat().st_size for path in case.folder.iterdir() if path.is_file())
        if len(batch) == BATCH_TESTS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def run_cases(
    cases: Sequence[Case], settings: Settings, open_executor: OpenExecutor, in_flight: int
) -> Iterator[list[Outcome]]:
    """Outcomes as they come. Batches that were running when a worker died are run again, one at a time."""
    waiting = deque(batches(cases))
    while waiting:
        suspects: list[tuple[list[Case], BaseException]] = []
        yield from _until_failure(waiting, suspects, settings, open_executor, in_flight)
        for batch, _ in suspects:
            yield from _isolated(batch, settings, open_executor)


def _until_failure(
    waiting: deque[list[Case]],
    failed: list[tuple[list[Case], BaseException]],
    settings: Settings,
    open_executor: OpenExecutor,
    in_flight: int,
) -> Iterator[list[Outcome]]:
    running: dict[Future[list[Outcome]], list[Case]] = {}
    with open_executor() as executor:
        while running or (waiting and not failed):
            while waiting and not failed and len(running) < in_flight:
                batch = waiting.popleft()
                try:
                    running[executor.submit(run_batch, batch, settings)] = batch
                except RuntimeError as error:  # The pool broke since the last result.
                    failed.append((batch, error))
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                batch = running.pop(future)
                if crash := future.exception():
                    failed.append((batch, crash))
                else:
                    yield future.result()


def _isolated(batch: list[Case], settings: Settings, open_executor: OpenExecutor) -> Iterator[list[Outcome]]:
    for half in filter(None, (batch[: len(batch) // 2], batch[len(batch) // 2 :])):
        failed: list[tuple[list[Case], BaseException]] = []
        yield from _until_failure(deque([half]), failed, settings, open_executor, 1)
        if failed and len(half) > 1:
            yield from _isolated(half, settings, open_executor)
        elif failed:
            detail = f"the worker crashed: {failed[0][1]!r}"
            yield [Outcome(half[0].name, target, "fail", detail) for target in settings.targets]
