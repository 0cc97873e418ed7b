"""A process of the local pool. It reads a job a line, and answers each with an empty line."""

import os
import sys
import threading
from queue import SimpleQueue


def main() -> None:
    lines: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        for line in sys.stdin.buffer:
            lines.put(line)
        os._exit(0)  # The sweep is gone, however it ended. A run resumes from its checkpoint.

    threading.Thread(target=listen, daemon=True).start()
    answers = os.dup(1)
    os.dup2(2, 1)

    from mbdg_repro.sweeps.jobs import Job, carry_out

    while True:
        carry_out(Job.model_validate_json(lines.get()))
        os.write(answers, b"\n")


if __name__ == "__main__":
    main()
