"""The stopwatch: every time that stitch measures comes from this package."""
