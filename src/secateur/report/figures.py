"""Numbers as people read them."""

MINUS = "\N{MINUS SIGN}"
TIMES = "\N{MULTIPLICATION SIGN}"


def count(value: float) -> str:
    for size, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * size:
            return f"{value / size:.3g} {unit}"
    return f"{value:.0f}"


def size(value: float) -> str:
    return f"{count(value)}B" if value >= 1000 else f"{value:.0f} B"


def amount(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def percent(share: float) -> str:
    return f"{share:.1%}"


def points(change: float) -> str:
    """A change of accuracy, with its sign."""
    text = f"{100 * change:+.1f}"
    return "0.0" if not float(text) else text.replace("-", MINUS)


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.95 else 1 if ratio < 99.5 else 0}f}{TIMES}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
