"""What all figures share: plain text, colours that suit both themes, and colour scales fitted to the data.

A figure is a plain dict in Plotly's schema. A report holds thousands, and ``plotly.graph_objects`` would spend minutes
validating them.
"""

import html
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from plotly.colors import sample_colorscale

Figure = dict[str, Any]
Floats = NDArray[np.floating[Any]]

BLUE, ORANGE, GREEN, PURPLE, GREY, ALARM = "#2f86d6", "#e8871a", "#27a376", "#a06cd5", "#8b909a", "#ff2d55"
GRID = "rgba(139,144,154,0.2)"

_STOPS = np.linspace(0, 1, 25)
_SEQUENTIAL = sample_colorscale("Viridis", list(_STOPS))
_SHARES = [f"rgba(235,140,10,{0.07 + 0.93 * stop:.2f})" for stop in _STOPS]
# No red, which is kept for what is not finite.
_DIVERGING = sample_colorscale([[0, "rgb(33,80,170)"], [0.5, "rgb(226,226,222)"], [1, "rgb(200,110,0)"]], list(_STOPS))


def plain(text: str) -> str:
    """``text`` such that Plotly shows it as it is: no tags, no ``%{...}`` fields, no ``$...$`` formulas."""
    return html.escape(text, quote=False).replace("%", "&#37;").replace("$", "&#36;")


def label(name: str) -> str:
    """A name on a category axis. The space keeps Plotly from taking row number 3 for the layer called "3"."""
    return plain(name or "(model)") + "\u00a0"


def axis(title: str = "", /, **settings: Any) -> dict[str, Any]:
    """An axis."""
    base = {"title": {"text": title, "standoff": 6}, "gridcolor": GRID, "zeroline": False}
    return base | settings


def log_axis(title: str, values: Floats, decades: float, ticks: int, /, **settings: Any) -> dict[str, Any]:
    """A logarithmic axis over at least ``decades``, so that a level curve looks level, with at most ``ticks``."""
    values = values[np.isfinite(values) & (values > 0)]
    low, high = np.log10([values.min(), values.max()]).tolist() if values.size else (0, 0)
    room = max((decades - (high - low)) / 2, (high - low) / 16)
    low, high = round(max(low - room, -300), 2), round(min(high + room, 300), 2)
    # Plotly's own choice puts up to nine labels in a decade, whatever the room.
    step = "D2" if 3 * (high - low) <= ticks + 1 and ticks > 3 else int(np.ceil((high - low) / ticks))
    labels = {"dtick": step, "exponentformat": "e", "minorloglabels": "complete", "tickangle": 0}
    return axis(title, type="log", range=[low, high], showticklabels=bool(values.size), **labels, **settings)


def row_axis(labels: list[str], title: str = "", **settings: Any) -> dict[str, Any]:
    """An axis with the first label at the top."""
    order = {"categoryorder": "array", "categoryarray": labels, "range": [len(labels) - 0.5, -0.5]}
    return axis(title, type="category", ticks="", tickfont={"size": 10}, **order, **settings)


def label_room(names: Iterable[str]) -> int:
    """The margin for these labels. A very long one loses its start, and is shown whole on hovering."""
    return min(max(52, 12 + 6 * max(map(len, names), default=0)), 260)


def figure(
    title: str, data: list[dict[str, Any]], meta: dict[str, Any], left: int = 52, bottom: int = 40, **layout: Any
) -> Figure:
    """A figure. ``meta`` tells the page's script what it may filter and mark: see ``static/draw.js``."""
    base = {
        "title": {"text": title, "x": 0, "xref": "container", "y": 1, "yanchor": "top", "pad": {"t": 8, "l": 4}},
        "font": {"size": 11, "family": "system-ui, sans-serif"},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        # Fixed, because Plotly draws everything again each time that it adjusts a margin.
        "margin": {"l": left, "r": 62 if "coloraxis" in layout else 12, "t": 50, "b": bottom, "autoexpand": False},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1,
            "yanchor": "bottom",
            "itemclick": False,
            "itemdoubleclick": False,
        },
        "showlegend": True,
        "hovermode": "closest",
        "height": 320,
        "meta": meta,
    }
    return {"data": data, "layout": base | layout}


def line(name: str, x: NDArray[Any], y: NDArray[Any], colour: str, **settings: Any) -> dict[str, Any]:
    """A value over steps. Few points also get markers, since one point alone draws no line."""
    return {
        "type": "scatter",
        "name": name,
        "x": x,
        "y": y,
        "mode": "lines+markers" if np.isfinite(y).sum() < 12 else "lines",
        "line": {"color": colour, "width": 1.5},
        "marker": {"size": 4},
        "hovertemplate": f"step %{{x:d}}<br>{name} %{{y:.4~g}}<extra></extra>",
    } | settings


def cells(
    values: Floats, kind: str, where: dict[str, Any], hover: str, top: float = 1
) -> tuple[list[dict[str, Any]], dict[str, Any], float]:
    """The traces of a heat map whose colour bar reaches up to ``top``, with its colour axis and the span of that."""
    known = values[np.isfinite(values)]
    if kind == "auto":
        kind = (
            "signed"
            if (known < 0).any()
            else "log"
            if known.size and known.max() > 100 * np.median(known)
            else "linear"
        )
    scale = fit_scale(known, kind)
    data = [_heatmap(values, where, hover) | {"name": "values", "coloraxis": "coloraxis"}]
    if kind in ("log", "change") and (known == 0).any():
        data += flat_cells("zero", np.where(values == 0, 0, np.nan), GREY, where, hover)
    return [*data, scale.bar(y=0, yanchor="bottom", len=top)], scale.coloraxis(), scale.span


def flat_cells(name: str, values: Floats, colour: str, where: dict[str, Any], hover: str) -> list[dict[str, Any]]:
    """Cells of one colour over a heat map, and their entry in the legend."""
    flat = {"name": name, "colorscale": [[0, colour], [1, colour]], "showscale": False}
    key = {"type": "scatter", "mode": "markers", "name": name, "x": [None], "y": [None]}
    return [_heatmap(values, where, hover) | flat, key | {"marker": {"symbol": "square", "size": 10, "color": colour}}]


def _heatmap(values: Floats, where: dict[str, Any], hover: str) -> dict[str, Any]:
    return {"type": "heatmap", "z": values, "hoverongaps": False, "hovertemplate": f"{hover}<extra></extra>"} | where


@dataclass(frozen=True)
class Scale:
    """Colours from ``low`` to ``high``, evenly spaced after ``forward``.

    Plotly has no logarithmic colour axis. Uneven stops give one, and cells keep their true values for hovering.
    """

    low: float
    high: float
    forward: Callable[[Any], Any]
    backward: Callable[[Any], Any]
    colours: list[str]
    ticks: list[float]

    @property
    def span(self) -> float:
        return float(self.forward(self.high) - self.forward(self.low))

    def coloraxis(self) -> dict[str, Any]:
        values = self.backward(self.forward(self.low) + _STOPS * self.span)
        stops = [0.0, *((values[1:-1] - self.low) / (self.high - self.low)).tolist(), 1.0]
        scale = [[float(f"{stop:.9g}"), colour] for stop, colour in zip(stops, self.colours, strict=True)]
        return {"cmin": self.low, "cmax": self.high, "colorscale": scale, "showscale": False}

    def bar(self, **settings: Any) -> dict[str, Any]:
        """An empty trace that carries the colour bar."""
        ticks = {"tickvals": [float(self.forward(t)) for t in self.ticks], "ticktext": [_short(t) for t in self.ticks]}
        marker = {
            "color": [0],
            "cmin": float(self.forward(self.low)),
            "cmax": float(self.forward(self.high)),
            "colorscale": [[i / (len(self.colours[::3]) - 1), c] for i, c in enumerate(self.colours[::3])],
            "colorbar": {"thickness": 10, "outlinewidth": 0, "x": 1, "xpad": 6, "ypad": 0} | ticks | settings,
        }
        hidden = {"x": [None], "y": [None], "hoverinfo": "skip", "showlegend": False}
        return {"type": "scatter", "mode": "markers", "name": "scale", "marker": marker} | hidden


def fit_scale(values: Floats, kind: str) -> Scale:
    """A scale for finite values of the ``kind`` ``"log"``, ``"signed"``, ``"share"`` or ``"linear"``.

    ``"change"`` is logarithmic with 1 in the middle. A logarithmic scale spans everything, so that a spike has its own
    colour, up to ``1e6`` times beyond the bulk.
    """
    values = values.astype(np.float64)
    sizes = np.abs(values[values != 0])
    if kind == "share" or not sizes.size:
        return Scale(0, 1, np.positive, np.positive, _SHARES, [0, 0.25, 0.5, 0.75, 1])
    if kind == "linear":
        low, high = float(values.min()), float(values.max())
        high = high if high > low else low + max(1.0, abs(low))
        return Scale(low, high, np.positive, np.positive, _SEQUENTIAL, _even_ticks(low, high))
    least, first, middle, last, most = np.quantile(sizes, [0, 0.02, 0.5, 0.98, 1], method="nearest").tolist()
    low, high = max(least, first / 10, 1e-300), min(most, last * 1e6, 1e300)
    if kind == "signed":
        knee = max(middle / 3, high * 1e-6)
        ticks = [tick for tick in _log_ticks(min(knee * 2, high / 10), high)[::-2] if tick >= knee] or [high]
        ticks = [*(-tick for tick in ticks), 0, *ticks]
        return Scale(-high, high, lambda x: np.arcsinh(x / knee), lambda y: np.sinh(y) * knee, _DIVERGING, ticks)
    if kind == "change":
        high = min(max(high, 1 / low, 4), 1e6)
        return Scale(1 / high, high, np.log, np.exp, _DIVERGING, _log_ticks(1 / high, high))
    if high < 4 * low:  # Noise on a steady value should not fill the whole scale.
        centre = low * (high / low) ** 0.5
        low, high = centre / 2, centre * 2
    return Scale(low, high, np.log, np.exp, _SEQUENTIAL, _log_ticks(low, high))


def _short(value: float) -> str:
    if value == 0 or 0.01 <= abs(value) < 1e4:
        return f"{value:.6g}"
    return np.format_float_scientific(value, precision=5, trim="-", exp_digits=1)


def _log_ticks(low: float, high: float) -> list[float]:
    first, last = int(np.floor(np.log10(low))), int(np.ceil(np.log10(high)))
    stride = -(-(last - first) // 7) or 1
    factors = (1, 2, 5) if high / low < 100 else (1,)
    ticks = [factor * 10.0**power for power in range(first, last + 1) if power % stride == 0 for factor in factors]
    return [tick for tick in ticks if low <= tick <= high]


def _even_ticks(low: float, high: float) -> list[float]:
    unit = 10.0 ** np.floor(np.log10(high - low))
    unit /= 1 if (high - low) / unit >= 4 else 2 if (high - low) / unit >= 2 else 5
    return (np.arange(np.ceil(low / unit), np.floor(high / unit) + 1) * unit).tolist()
