import threading
from contextlib import contextmanager


@contextmanager
def paused(engine):
    """No step runs meanwhile."""
    stopped, resume = threading.Event(), threading.Event()
    holder = threading.Thread(target=engine.between_steps, args=[lambda: (stopped.set(), resume.wait())])
    holder.start()
    try:
        assert stopped.wait(300)
        yield engine.scheduler
    finally:
        resume.set()
        holder.join()
