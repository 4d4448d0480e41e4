"""Prints the figures as the manual's table."""

from statistics import median

from machine import Limits
from servers import OURS
from work import Side, Work

# For each work and side's name, a figure from each round.
Results = dict[tuple[Work, str], list[float]]


def spread(figures: list[float]) -> str:
    return f"{median(figures):.3g} ({min(figures):.3g} to {max(figures):.3g})"


def times_better(work: Work, figure: float, other: float) -> float:
    return figure / other if work.is_rate else other / figure


def comparison(work: Work, side: Side, results: Results) -> str:
    """With the best peer."""
    ours = median(results[work, side.name])
    if work == Work.PAUSE:
        return f"{ours / median(results[Work.TILE, side.name]):.2f} of a tile's time"
    ratios = {
        name: times_better(work, ours, median(figures))
        for (other_work, name), figures in results.items()
        if other_work == work and not name.startswith(OURS)
    }
    if not ratios:
        return ""
    peer = min(ratios, key=ratios.__getitem__)
    return f"{ratios[peer]:.2f} × {peer}"


def share_of_limit(work: Work, side: Side, results: Results, limits: Limits) -> str:
    best = limits.best(work, side.dtype.startswith("int8"))
    if best is None or side.dtype.startswith("int4"):
        return ""
    return f"{times_better(work, median(results[work, side.name]), best):.0%}"


def show(sides: list[Side], results: Results, limits: Limits) -> None:
    print("| Work | Side | Median (range) | Speed against the peer | Share of the limit |")
    print("|---|---|---|---|---|")
    for work in Work:
        measured = [side for side in sides if (work, side.name) in results]
        for side in measured:
            cells = [work.value if side is measured[0] else "", side.name]
            cells.append(spread(results[work, side.name]))
            is_ours = side.program == OURS
            cells.append(comparison(work, side, results) if is_ours else "")
            cells.append(share_of_limit(work, side, results, limits) if is_ours else "")
            print(f"| {' | '.join(cells)} |")
    print(f"\nThe limits are {limits}.")
