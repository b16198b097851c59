"""One limit on every library's threads, and an ordered parallel map that respects it."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Semaphore
from typing import TypeVar

Job = TypeVar("Job")
Output = TypeVar("Output")

MAX_PENDING_JOBS = 16  # Jobs hold whole frames.


def count_cores() -> int:
    """The number of cores that this process may use. Only Linux has an affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit_threads(requested: int) -> int:
    """Limit the other libraries to one thread each, and return the network's thread count.

    `requested` is its maximum, or 0 for all cores. The other libraries' calls take a fraction of a
    millisecond, too little to parallelize, and their idle threads would spin.
    """
    import cv2
    import faiss
    from threadpoolctl import threadpool_limits

    cv2.setNumThreads(1)
    faiss.omp_set_num_threads(1)
    threadpool_limits(1)
    return min(requested or count_cores(), count_cores())


def map_in_order(
    work: Callable[[Job], Output],
    jobs: Iterator[Job],
    threads: int,
    get_max_pending: Callable[[], int] | None = None,
) -> Iterator[Output]:
    """Like `map`, with at most `threads` threads busy at once, including the caller's.

    `get_max_pending` returns the current limit on pending jobs, if that depends on their size.
    """
    if threads == 1:
        yield from map(work, jobs)
        return
    worker_slots = Semaphore(threads - 1)  # The caller holds the last slot, except while it waits.

    def run_job(job: Job) -> Output:
        with worker_slots:
            return work(job)

    def pop_oldest_result() -> Output:
        future = pending.popleft()
        if not future.done():
            worker_slots.release()
            future.exception()
            worker_slots.acquire()
        return future.result()

    pending: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while True:
            try:
                pending.append(pool.submit(run_job, next(jobs)))
            except Exception as error:
                # Keep the jobs that were read before the source failed.
                yield from (pop_oldest_result() for _ in list(pending))
                if isinstance(error, StopIteration):
                    return
                raise
            while len(pending) > (
                get_max_pending() if get_max_pending else min(2 * threads, MAX_PENDING_JOBS)
            ):
                yield pop_oldest_result()
