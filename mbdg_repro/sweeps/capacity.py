"""How many training processes this machine can run at once."""

import os

BYTES_A_WORKER = 2 * 2**30


def capacity() -> int:
    """By its cores, the threads of each process, and its memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = os.environ.get("OMP_NUM_THREADS", "")
    most = (cores or 1) // max(1, int(threads) if threads.isdecimal() else 1)
    if hasattr(os, "sysconf"):
        most = min(most, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // BYTES_A_WORKER)
    return max(1, most)
