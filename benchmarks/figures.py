"""Table cells from each round's seconds: the figure from the medians, and its range over the rounds."""

from statistics import median


def rate(pairs, seconds):
    return f"{pairs / median(seconds):.3f} ({pairs / max(seconds):.3f} to {pairs / min(seconds):.3f})"


def speed_up(seconds, baseline):
    ratios = [theirs / ours for ours, theirs in zip(seconds, baseline, strict=True)]
    return f"{median(baseline) / median(seconds):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
