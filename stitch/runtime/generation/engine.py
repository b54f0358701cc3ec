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
            self._post(lambda: self.scheduler.waiting.append(job), own=job)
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

    def _post(self, message: Callable[[], None], own: Job | None = None) -> None:
        """Leaves a message. A caller who finds the engine idle serves its `own` job up to the first token.

        That spares it two waits for a thread to wake. It may be interrupted anywhere, so it serves no other.
        """
        was_busy = True
        try:
            with self._lock:
                was_busy, self.is_busy = self.is_busy, True
                if was_busy or own is None:
                    self._messages.put(message)
            if own and not was_busy:
                message()
                with self._runner.on_stream():
                    while self._messages.empty() and not own.has_news:
                        self._advance()
        except BaseException:
            if not was_busy:
                self._fail_all(InterruptedError())
            raise
        finally:
            if not was_busy and not self._rests():
                _THREADS.run(self._serve)

    def _serve(self) -> None:
        while not self._rests():
            try:
                with self._runner.on_stream():
                    while self._read_messages():
                        self._advance()
            except Exception as error:
                self._fail_all(error)

    def _rests(self) -> bool:
        """Makes the engine idle, if nothing is left to do."""
        with self._lock:
            self.is_busy = self._has_work() or not self._messages.empty()
            return not self.is_busy

    def _has_work(self) -> bool:
        return bool(self._in_flight or self.scheduler.running or self.scheduler.waiting)

    def _read_messages(self) -> bool:
        """Gives whether there is work after them."""
        while not self._messages.empty():
            self._messages.get()()
        return self._has_work()

    def _advance(self) -> None:
        """Launches a step or collects one, or both. If every sequence waits for its caller, so does this."""
        if self.scheduler.waiting:
            self._forget_stale_prefixes()
            for sequence in self.scheduler.admit():
                self._runner.start(sequence)
        if step := self.scheduler.next_step():
            self._in_flight.append(self._runner.launch(step))
            self.scheduler.note(step)
        if len(self._in_flight) >= (STEPS_IN_FLIGHT if step else 1):
            self._collect(self._in_flight.popleft())
        elif not step:
            self._messages.get()()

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
        # The steps in flight still read their mailboxes. A broken device fails the next job too.
        with contextlib.suppress(RuntimeError):
            self._runner.wait()
