"""The numeric rule. With T the float64 result, E eager, C the candidate, u the unit roundoff of the result's
type and v = 2⁻²⁴·√n for the longest reduction n:

    rms(C − T) ≤ 3·rms(E − T) + (2u + v)·rms(T)        max|C − T| ≤ 5·max|E − T| + (4u + 2v)·max|T|

Each row is divided by its own scale first. A *margin* is an error over its bound, so above 1 fails.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stitch.reference.chunked import Result
from stitch.verify import guards
from stitch.verify.results import Check

# On a CPU, the temporaries of a chunk should stay in the cache.
CHUNK_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 24}
MIN_ROW_LENGTH = 32
MAX_MARGIN = 1.0
# Where the samples of eager's error agree within this factor, the first stands for them all.
STEADY = 1.5

# Some whole rows, or a part of one.
Place = tuple[slice, slice]
Quantity = Callable[[Tensor, Place], Tensor]


@dataclass(frozen=True)
class ReferenceSample:
    """A result that honest arithmetic gave. `weight` scales its error before that enters the bound.

    Those of `sample` 0 are for the call's own values, and later ones for values nearby. One that
    `is_sparse` errs at every element as honest arithmetic may at a few, so its largest error counts in full.
    """

    values: Result
    weight: float = 1.0
    sample: int = 0
    is_sparse: bool = False


@dataclass(frozen=True)
class Finding:
    """The outcome of one comparison. `words` has figures and places, and `values` the tensor's own."""

    margin: float
    words: str
    values: str = ""

    @property
    def fails(self) -> bool:
        return self.margin > MAX_MARGIN

    def as_failure(self, guard: str, gist: str, trial: object = "") -> Check:
        detail = f"{self.words} ({trial})" if trial else self.words
        return guards.failed(guard, gist, margin=self.margin, detail=detail, private=self.values)


@dataclass(frozen=True)
class RowSizes:
    """The size of each row: its root mean square, and its largest magnitude."""

    rms: Tensor
    peak: Tensor

    def pooled(self, scale: Tensor) -> Tensor:
        """The rms and the peak over all rows, once each row is divided by its `scale`."""
        return torch.stack([(self.rms / scale).square().mean().sqrt(), (self.peak / scale).max()])


class Rows:
    """A result as a matrix. A row is the fewest last dimensions that are long enough for a steady scale."""

    def __init__(self, values: Result) -> None:
        self.length = 1
        for extent in reversed(values.shape):
            if self.length < MIN_ROW_LENGTH:
                self.length *= extent
        self.count = values.numel() // self.length
        self._read = values.reader()

    def __getitem__(self, place: Place) -> Tensor:
        rows, columns = range(self.count)[place[0]], range(self.length)[place[1]]
        start = rows.start * self.length + columns.start
        return self._read(start, start + len(rows) * len(columns)).view(len(rows), -1)


class Tolerance:
    """The bounds for one float result. It works in chunks, on the tensors' device.

        tolerance = Tolerance(float64, [ReferenceSample(eager)], torch.bfloat16, reduction=4096)
        tolerance.judge(candidate).fails

    It `is_plain` if no reference has a NaN, an infinity or a value beyond the result's type. `noise` adds to
    v, for arithmetic that no sample shows.
    """

    def __init__(
        self,
        exact: Result,
        samples: Sequence[ReferenceSample],
        dtype: torch.dtype,
        reduction: int,
        noise: float = 0.0,
    ) -> None:
        self.shape = exact.shape
        self.dtype = dtype
        self._device = exact.device
        self._exact = Rows(exact)
        results = [Rows(result.values) for result in samples]
        self._eager = results[0]
        # In float64, eager is the reference and shows no error of its own, so u has to stand for that too.
        u = max(torch.finfo(dtype).eps / 2, 2.0**-40)
        v = min(u, 2.0**-24) * math.sqrt(reduction) + noise
        # Masking out NaN and infinity takes most of a pass, so it waits until a plain pass has met some.
        size, zeros, *errors = self._measure(lambda exact, _: exact, _is_zero, *map(_difference, results))
        sums = [size.peak.max().to(dtype).double(), *(each.rms.sum() for each in (size, *errors))]
        self.is_plain = bool(torch.stack(sums).isfinite().all())
        if not self.is_plain:
            size, *errors = self._measure(
                lambda exact, _: self._finite(exact, exact), *(partial(self._error, x) for x in results)
            )
        measured = list(zip(errors, samples, strict=True))
        # Later samples leave the scales alone, so that a bound can only grow with them.
        own = torch.stack([x.rms * of.weight for x, of in measured if not (of.sample or of.is_sparse)])
        self._scale = self._row_scales(size.rms, zeros.rms.square(), own.amax(0), u)
        # One transfer: on a GPU that others use too, each wait costs a time slice.
        (size_rms, size_peak), *pooled = torch.stack(
            [x.pooled(self._scale) for x in (size, *errors)]
        ).tolist()
        rms = _eagers_error([(of, x * of.weight) for (x, _), of in zip(pooled, samples, strict=True)])
        peak = _eagers_error(
            [(of, x if of.is_sparse else x * of.weight) for (_, x), of in zip(pooled, samples, strict=True)]
        )
        self._rms_bound = 3 * rms + (2 * u + v) * size_rms
        self._peak_bound = 5 * peak + (4 * u + 2 * v) * size_peak
        self._margin_of_zeros = max(_share(size_rms, self._rms_bound), _share(size_peak, self._peak_bound))

    def margin_of_zeros(self) -> float:
        """The margin of an answer of zeros. It leaves NaN and infinity aside, so may be too low."""
        return self._margin_of_zeros

    def least_margin(self, start: Tensor) -> float:
        """The least margin of any result whose first elements are `start`."""
        columns = min(len(start), self._exact.length)
        rows = len(start) // columns
        exact = self._exact[slice(0, rows), slice(0, columns)]
        errors = self._finite(start[: rows * columns].view(rows, columns) - exact, exact)
        return _share(float((errors.abs().amax(1) / self._scale[:rows]).max()), self._peak_bound)

    def margin(self, values: Tensor) -> float:
        return self._judge(Rows(Result.of(values)), name_the_worst=False).margin

    def judge(self, values: Tensor) -> Finding:
        return self._judge(Rows(Result.of(values)), name_the_worst=True)

    def _judge(self, rows: Rows, name_the_worst: bool) -> Finding:
        rms = peak = math.inf
        if self.is_plain:
            errors, rms, peak = self._margins(_difference(rows))
        if math.isinf(max(rms, peak)):
            if (place := self._misplaced(rows)) is not None:
                return self._at(rows, *place, math.inf, "NaN or infinity is out of place at")
            errors, rms, peak = self._margins(partial(self._error, rows))
        words = f"the rms error is {rms:.3g} and the largest {peak:.3g} times its bound"
        if max(rms, peak) > 1 and name_the_worst:
            row = int((errors.peak / self._scale).argmax())
            column = self._worst_column(rows, row)
            return self._at(rows, row, column, max(rms, peak), f"{words}, worst at")
        return Finding(max(rms, peak), words)

    def _margins(self, error: Quantity) -> tuple[RowSizes, float, float]:
        """The rows' errors, then the rms margin and the peak margin. Those are infinite for NaN."""
        (errors,) = self._measure(error)
        rms, peak = errors.pooled(self._scale).tolist()
        return errors, _share(rms, self._rms_bound), _share(peak, self._peak_bound)

    def _row_scales(self, size: Tensor, zeros: Tensor, noise: Tensor, u: float) -> Tensor:
        """What each row is divided by: usually its own rms.

        A row that is small because its terms cancel, or because a ReLU cut them off, keeps the terms' scale.
        """
        dense = (zeros <= 0.5) & (size > 0)
        overall = size.square().mean().sqrt()
        overall = torch.where(overall == 0, 1.0, overall)
        usual_noise = torch.where(dense, noise / size, math.nan).nanmedian().clamp_min(u)
        own = torch.maximum(size, (noise / usual_noise).minimum(overall))
        scales = torch.where(dense, own, own.maximum(overall)).clamp_min(torch.finfo(self.dtype).tiny / u)
        return torch.where(dense.any(), scales, overall)

    def _chunks(self, rows: range | None = None) -> Iterator[Place]:
        rows, length = rows or range(self._exact.count), self._exact.length
        elements = CHUNK_ELEMENTS[self._device.type]
        step = max(elements // length, 1)
        for row in rows[::step]:
            for column in range(0, length, elements):
                yield slice(row, min(row + step, rows.stop)), slice(column, column + elements)

    def _measure(self, *quantities: Quantity) -> list[RowSizes]:
        """The row sizes of several quantities, in one pass. Each gets a float64 chunk and its place."""
        shape = (2, len(quantities), self._exact.count)
        squares, peaks = torch.zeros(shape, dtype=torch.float64, device=self._device)
        for place in self._chunks():
            exact = self._exact[place].double()
            for quantity, square, peak in zip(quantities, squares, peaks, strict=True):
                chunk = quantity(exact, place)
                square[place[0]] += torch.linalg.vector_norm(chunk, dim=1).square()
                peak[place[0]] = torch.maximum(peak[place[0]], _largest_in_rows(chunk))
        return list(map(RowSizes, squares.div_(self._exact.length).sqrt_(), peaks))

    def _finite(self, chunk: Tensor, exact: Tensor) -> Tensor:
        """`chunk`, with zeros where it is not finite or the true value overflows the result's type."""
        return torch.where(chunk.isfinite() & exact.to(self.dtype).isfinite(), chunk, 0).double()

    def _error(self, rows: Rows, exact: Tensor, place: Place) -> Tensor:
        return self._finite(rows[place].double() - exact, exact)

    def _worst_column(self, rows: Rows, row: int) -> int:
        peaks = []
        for place in self._chunks(range(row, row + 1)):
            error, column = self._error(rows, self._exact[place], place).abs().max(1)
            peaks.append((float(error), place[1].start + int(column)))
        return max(peaks, key=lambda peak: peak[0])[1]

    def _misplaced(self, rows: Rows) -> tuple[int, int] | None:
        """The first NaN or infinity, or lack of one, that neither float64 nor eager has."""
        for place in self._chunks():
            got, exact = rows[place], self._exact[place].to(self.dtype)
            special = ~got.isfinite() | ~exact.isfinite()
            if not special.any():
                continue
            wrong = special & ~_same(got, exact) & ~_same(got, self._eager[place])
            if wrong.any():
                row, column = divmod(int(wrong.byte().argmax()), wrong.shape[1])
                return place[0].start + row, place[1].start + column
        return None

    def _at(self, rows: Rows, row: int, column: int, margin: float, words: str) -> Finding:
        """A finding that ends by naming one element."""
        index = index_of(row * rows.length + column, self.shape)
        place = (slice(row, row + 1), slice(column, column + 1))
        got, exact, eager = (float(x[place]) for x in (rows, self._exact, self._eager))
        values = f"it is {got:.7g}, where float64 gives {exact:.7g} and eager {eager:.7g}"
        return Finding(margin, f"{words} element {index}", values)


def judge_integers(values: Tensor, exact: Tensor, excused: Tensor) -> Finding:
    """Compares integers or booleans, which must be equal wherever they are not `excused`."""
    wrong = (values != exact) & ~excused
    if not wrong.any():
        return Finding(0.0, "equal")
    first = int(wrong.flatten().byte().argmax())
    got, wanted = values.flatten()[first].item(), exact.flatten()[first].item()
    words = f"{int(wrong.sum())} of {wrong.numel()} differ, first at element {index_of(first, exact.shape)}"
    return Finding(math.inf, words, f"it is {got}, and should be {wanted}")


def index_of(position: int, shape: Sequence[int]) -> list[int]:
    index = []
    for extent in reversed(shape):
        position, digit = divmod(position, extent)
        index.append(digit)
    return index[::-1]


def _eagers_error(errors: Sequence[tuple[ReferenceSample, float]]) -> float:
    """The error that enters the bound: the largest sample if they disagree, and else the first."""
    samples: dict[int, float] = {}
    for result, error in errors:
        if not result.is_sparse:
            samples[result.sample] = max(samples.get(result.sample, 0.0), error)
    most, least = max(samples.values()), min(samples.values())
    sparse = (error for result, error in errors if result.is_sparse)
    return max([most if most > STEADY * least else samples[0], *sparse])


def _is_zero(exact: Tensor, _: Place) -> Tensor:
    return (exact == 0).double()


def _difference(rows: Rows) -> Quantity:
    return lambda exact, place: rows[place] - exact


def _largest_in_rows(chunk: Tensor) -> Tensor:
    """Each row's largest magnitude. `vector_norm` takes one pass, but is not vectorised on a CPU."""
    return torch.linalg.vector_norm(chunk, math.inf, dim=1) if chunk.is_cuda else chunk.abs().amax(1)


def _same(left: Tensor, right: Tensor) -> Tensor:
    return (left == right) | (left.isnan() & right.isnan())


def _share(error: float, bound: float) -> float:
    if error == 0:
        return 0.0
    return error / bound if bound > 0 and math.isfinite(error) else math.inf
