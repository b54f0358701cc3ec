"""The thread that steps a paged decoder for all its callers. It runs no code of theirs."""

import contextlib
import itertools
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from stitch.errors import UsageError
from stitch.runtime.extension import Extension
from stitch.runtime.generation.pages import PAGE_SIZE
from stitch.runtime.generation.runner import STEPS_IN_FLIGHT, Launched, Runner, limits_of
from stitch.runtime.generation.sampling import NO_TOKEN, no_distribution
from stitch.runtime.generation.scheduler import Scheduler, pages_for
from stitch.runtime.generation.sequence import Job, Sequence


class _Threads:
    """The threads that serve engines. They outlast their work, since starting one can take a millisecond."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def run(self, work: Callable[[], None]) -> None:
        try:
            self._pool.submit(work)
        except RuntimeError:
            # The main thread has ended, and others go on.
            threading.Thread(target=work).start()

    def _renew(self) -> None:
        self._pool = ThreadPoolExecutor(sys.maxsize, thread_name_prefix="stitch-generate")


_THREADS = _Threads()


class Engine:
    """Any thread may call its methods, which leave a message. A thread serves it while there is work."""

    def __init__(self, extension: Extension, sampler: bytes | None) -> None:
        self._extension = extension
        self.scheduler = Scheduler(limits_of(extension.manifest))
        self._runner = Runner(extension, self.scheduler.limits, sampler)
        self._in_flight: deque[Launched] = deque()
        self._messages: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock, self.is_busy = threading.Lock(), False
        self._revision: object = None

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Queues `job`, and cancels whatever is left of it at the end."""
        needed, pages = sum(map(pages_for, job.sequences)), self.scheduler.limits.pages
        if needed > pages:
            raise UsageError(
                f"This call may need {needed * PAGE_SIZE} tokens of cache, out of {pages * PAGE_SIZE}.",
                "Split the batch, pass a lower max_new_tokens, or compile with a larger cache_tokens.",
            )
        try:
            self._post(lambda: self.scheduler.waiting.append(job), takes_a_step=True)
            yield
        finally:
            if not job.is_done:
                self._post(lambda: self.scheduler.cancel(job))

    def guide(self, job: Job, tokens: list[int]) -> None:
        """Appends a token to each of the job's guided sequences."""
        self._post(lambda: self._append(job, tokens))

    def stop(self, sequence: Sequence) -> None:
        self._post(lambda: self.scheduler.finish(sequence))

    def lend_cache(self, *_: object) -> None:
        """Comes before a call of the decoder that is not the engine's, which may overwrite any page."""
        self._runner.wait()
        self._revision = None

    def _post(self, message: Callable[[], None], takes_a_step: bool = False) -> None:
        """With `takes_a_step`, a caller who finds the engine idle launches a step itself, which is sooner."""
        was_busy = True
        try:
            with self._lock:
                self._messages.put(message)
                was_busy, self.is_busy = self.is_busy, True
            if takes_a_step and not was_busy:
                with self._runner.on_stream():
                    self._launch()
        except BaseException as error:
            # An interrupt may have come anywhere.
            if not was_busy:
                self._fail_all(error if isinstance(error, Exception) else InterruptedError())
            raise
        finally:
            if not was_busy:
                _THREADS.run(self._serve)

    def _serve(self) -> None:
        while True:
            try:
                with self._runner.on_stream():
                    while self._advance():
                        pass
            except Exception as error:
                self._fail_all(error)
            with self._lock:
                if self._messages.empty():
                    self.is_busy = False
                    return

    def _launch(self) -> bool:
        """Reads the messages, and launches a step if any token is ready."""
        while not self._messages.empty():
            self._messages.get()()
        if self.scheduler.waiting:
            self._forget_stale_prefixes()
            for sequence in self.scheduler.admit():
                self._runner.start(sequence)
        if step := self.scheduler.next_step():
            self._in_flight.append(self._runner.launch(step))
        return step is not None

    def _advance(self) -> bool:
        """Launches a step or collects one, or both. Gives False once there is no job left."""
        step = self._launch()
        if len(self._in_flight) >= (STEPS_IN_FLIGHT if step else 1):
            self._collect(self._in_flight.popleft())
        elif not step and self.scheduler.running:
            self._messages.get()()  # Every sequence waits for its caller.
        elif not step:
            return False
        return True

    def _forget_stale_prefixes(self) -> None:
        """New weights, or a reset of the module, leave the cache with other keys than its prefixes have."""
        cache = next(iter(self._extension.state().values()))
        revision = (self._extension.store.revision, cache._version)
        if revision != self._revision:
            self._revision = revision
            self.scheduler.pool.forget()

    def _collect(self, launched: Launched) -> None:
        results, step = launched.tokens(), launched.step
        self._extension.check()
        for span in step.sampled:
            tokens = list(itertools.islice(results, 1 + len(span.draft)))
            if span.sequence.is_done:
                continue
            if tokens[0] == NO_TOKEN:
                self._fail(span.job, no_distribution())
            else:
                self.scheduler.accept(span, tokens)
        for span, logits in zip(step.guided, () if launched.logits is None else launched.logits, strict=True):
            span.sequence.logits.append(logits)
        for job in {span.job for span in (*step.sampled, *step.guided)}:
            if job.streams or job.is_done:
                job.wake()

    def _append(self, job: Job, tokens: list[int]) -> None:
        for sequence, token in zip(job.sequences, tokens, strict=True):
            if sequence in self.scheduler.running:
                self._runner.write(sequence, sequence.written, [token])
                sequence.tokens.append(token)
                sequence.written += 1

    def _fail(self, job: Job, error: Exception) -> None:
        job.fail(error)
        self.scheduler.cancel(job)

    def _fail_all(self, error: Exception) -> None:
        """After a step has failed, nothing is known of the cache."""
        scheduler, self.scheduler = self.scheduler, Scheduler(self.scheduler.limits)
        self._in_flight.clear()
        for job in {*scheduler.running.values(), *scheduler.waiting}:
            job.fail(error)
