"""A tensor's histogram, small enough to draw a thousand of."""

from dataclasses import dataclass

import numpy as np

from calibrant_workers.quantization.grids import Grid
from calibrant_workers.stats.histogram import TensorStats

BARS, HEIGHT = 64, 30


@dataclass(frozen=True)
class Chart:
    """Magnitudes run from 0 to `peak` across, and counts are logarithmic."""

    outline: str  # An SVG path, BARS wide and HEIGHT high.
    peak: float
    clip: float
    clipped_share: float
    sqnr_db: float | None  # Of the tensor itself, rounded and clipped.

    @property
    def clip_position(self) -> float:
        return round(BARS * self.clip / self.peak, 2)


def chart(stats: TensorStats, clip: float | None, grid: Grid | None) -> Chart | None:
    if not clip or not stats.count or not stats.ordinary.peak:
        return None
    centres, counts = stats.magnitudes()
    peak = max(stats.ordinary.peak, clip)
    bars = np.log1p(np.histogram(centres, BARS, (0, peak), weights=counts)[0])
    tops = np.rint(HEIGHT * (1 - bars / bars.max()) - (bars > 0)).clip(0).astype(int)
    sqnr_db = None
    if grid:
        scale = clip / grid.limit
        noise = counts @ np.square(centres - grid.snap(centres / scale) * scale)
        sqnr_db = float(10 * np.log10(counts @ np.square(centres) / noise)) if noise else None
    outline = f"M0 {HEIGHT}{''.join(f'V{top}h1' for top in tops)}V{HEIGHT}z"
    return Chart(outline, peak, clip, float(counts[centres > clip].sum() / counts.sum()), sqnr_db)
