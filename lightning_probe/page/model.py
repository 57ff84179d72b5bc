"""The figures of the whole model: the heat map and the depth profile."""

from typing import Any

import numpy as np

from lightning_probe.page import menu
from lightning_probe.page.style import (
    ALARM,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Figure,
    Floats,
    axis,
    cells,
    figure,
    flat_cells,
    label,
    line,
    log_axis,
    plain,
    row_axis,
)
from lightning_probe.page.timeline import Timeline
from lightning_probe.page.windows import Windows, thin_line

_STRIP = 96
_MARGINS = 86


def heat_map(timeline: Timeline, signal: str, statistic: str) -> Figure:
    """Names by steps, under a strip with the loss and the gradient norm of every step."""
    title, kind, _ = menu.describe(signal, statistic)
    windows, steps, rows = timeline.windows, timeline.columns, timeline.rows(signal)
    values = windows.extreme(timeline.grid(signal, statistic), log=kind in ("log", "change")).T
    labels = [label(name) for _, name in rows]
    height = _height(timeline) - _MARGINS
    top = 1 - _STRIP / height
    where = {"x": steps, "y": labels, "meta": "rows"}
    heading = "%{y}<br>step %{x:d}" + (" or near it" if windows.thinned else "")

    data, colours, span = cells(values, kind, where, f"{heading}<br>{plain(title)} %{{z:.4~g}}", top)
    broken = windows.greatest(timeline.grid(signal, "nonfinite")).T
    if (broken > 0).any():
        counts = np.where(broken > 0, broken, np.nan)
        data += flat_cells("non-finite", counts, ALARM, where, f"{heading}<br>%{{z:,d}} NaN or infinite")
    data += _finding_marks(timeline, rows) + _strip(timeline)

    strip = {"domain": [top + 12 / height, 1], "showgrid": False, "fixedrange": True}
    loss, norm = (np.concatenate([[], *(t["y"] for t in data if t.get("yaxis") == on)]) for on in ("y2", "y3"))
    return figure(
        f"<b>{menu.SIGNALS[signal]}</b>: {plain(title)}",
        data,
        {"rows": rows, "steps": True, "span": span},
        height=height + _MARGINS,
        coloraxis=colours,
        xaxis=axis("step", showgrid=False, range=_step_range(timeline)),
        yaxis=row_axis(labels, domain=[0, top], showgrid=False),
        yaxis2=axis(color=BLUE, **strip) if (loss < 0).any() else log_axis("", loss, 0.8, 4, color=BLUE, **strip),
        yaxis3=log_axis("", norm, 1, 4, overlaying="y2", side="right", color=ORANGE, tickmode="linear", **strip),
    )


def _height(timeline: Timeline) -> int:
    """Room for every label in a small model, and at least a pixel for every row in a large one."""
    count = max(map(len, timeline.names.values()))
    return max(min(max(15 * count, 150), 400), count + count // 4) + _STRIP + _MARGINS


def _step_range(timeline: Timeline) -> list[float]:
    """From the first sample to the last step watched, with room for the outer cells."""
    steps, pulses = timeline.columns, timeline.run.steps["step"]
    before, after = (steps[1] - steps[0], steps[-1] - steps[-2]) if len(steps) > 1 else (1, 1)
    last = max(steps[-1] + after / 2, pulses.max() if len(pulses) and timeline.stage == "train" else 0)
    return [float(steps[0] - before / 2), float(last + (last - steps[0]) / 100)]


def _strip(timeline: Timeline) -> list[dict[str, Any]]:
    pulses = timeline.run.steps if timeline.stage == "train" and len(timeline.run.steps) else timeline.totals
    steps, limit, data = pulses["step"].to_numpy(), 2 * timeline.detail.columns, []
    for column, name, colour, on in ("loss", "loss", BLUE, "y2"), ("grad_norm", "gradient norm", ORANGE, "y3"):
        if column in pulses and (known := np.isfinite(values := pulses[column].to_numpy(np.float64))).any():
            points = thin_line(steps[known], values[known], limit, log=bool((values[known] > 0).all()))
            data.append(line(name, *points, colour, yaxis=on))
    if "skipped" in pulses and pulses is not timeline.totals:
        # A loss scaler's overflow is routine, so it is not drawn as an alarm.
        for name, colour, marked in (
            ("skipped step", GREY, pulses["skipped"]),
            ("non-finite step", ALARM, pulses["nonfinite"] & ~pulses["skipped"]),
        ):
            if len(at := steps[marked.to_numpy(bool)]):
                at = at[Windows(len(at), limit).starts]
                level = np.full(len(at), np.nanmax(data[0]["y"]) if data else 1.0)
                marker = {"symbol": "x-thin", "size": 6, "line": {"color": colour, "width": 1.5}}
                hover = {"hovertemplate": f"{name} %{{x:d}}<extra></extra>", "marker": marker}
                data.append(
                    line(name, at, level, colour, yaxis=data[0]["yaxis"] if data else "y2", mode="markers") | hover
                )
    return data[::-1]


def _finding_marks(timeline: Timeline, rows: list[list[str]]) -> list[dict[str, Any]]:
    marks = []
    for finding in timeline.findings:
        layer = timeline.culprit(finding)
        names = [name for _, name in rows if name == finding.name] or [name for owner, name in rows if owner == layer]
        marks += [(finding.step, label(name), plain(finding.kind)) for name in names[:1]]
    if not marks:
        return []
    x, y, text = map(list, zip(*marks, strict=True))
    return [
        {
            "type": "scatter",
            "name": "finding",
            "mode": "markers",
            "x": x,
            "y": y,
            "text": text,
            "meta": "rows",
            "cliponaxis": False,
            "marker": {"size": 11, "symbol": "diamond", "color": "white", "line": {"color": ALARM, "width": 2.5}},
            "hovertemplate": "%{y}<br>step %{x:d}<br>%{text}<extra></extra>",
        }
    ]


# The panel, signal, statistic, name and colour of each curve.
_CURVES = (
    (1, "activation", "absmax", "largest", GREY),
    (1, "activation", "rms", "rms", BLUE),
    (2, "weight_grad", "rms", "weights", GREEN),
    (2, "activation_grad", "rms", "outputs", ORANGE),
    (3, "update", "ratio", "÷ weight", "#a06cd5"),
)
_PANELS = {1: "activation", 2: "gradient rms", 3: "update"}
_BACKDROP = {"yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line": {"width": 0}, "fillcolor": "#8b909a14"}


def depth_profile(timeline: Timeline, step: int) -> Figure:
    """Activation scale, gradient flow and update ratio, from input to output, at the sample nearest to a step."""
    at = timeline.position(step)
    curves = [curve for curve in _CURVES if curve[1] in timeline.names]
    panels = sorted({curve[0] for curve in curves})
    order = {layer: row for row, layer in enumerate(timeline.depth)}
    labels = [label(layer) for layer in order]
    data, shapes, axes = [], [], {}
    for place, panel in enumerate(panels):
        on, rim = f"x{panel}".removesuffix("1"), f"x{panel + 3}"
        domain = [place / len(panels) + 0.03 * bool(place), (place + 1) / len(panels)]
        shown: list[Floats] = []
        keys = (f'<span style="color:{colour}">{name}</span>' for own, *_, name, colour in curves if own == panel)
        title = f"{_PANELS[panel]}<br>{', '.join(keys)}"
        shapes.append({"xref": "paper", "x0": domain[0], "x1": domain[1]} | _BACKDROP)
        for _, signal, statistic, name, colour in (curve for curve in curves if curve[0] == panel):
            rows = timeline.rows(signal)
            values, broken = timeline.grid(signal, statistic)[at], timeline.grid(signal, "nonfinite")[at] > 0
            y = np.array([labels[order[layer]] for layer, _ in rows], object)
            text = np.array([plain(full[len(layer) :].lstrip(".")) for layer, full in rows], object)
            good = np.isfinite(values) & (values > 0)
            hover = f"%{{y}}%{{text}}<br>{menu.SIGNALS[signal]}"
            dots = {"type": "scatter", "mode": "markers", "meta": "rows", "showlegend": False}
            joined = signal.startswith("activation")
            data.append(
                dots
                | {"name": name, "x": values[good], "y": y[good].tolist(), "text": text[good].tolist(), "xaxis": on}
                | {"mode": "lines+markers" if joined else "markers"}
                | {"marker": {"color": colour, "size": 4 if joined or len(labels) > 80 else 5}}
                | {"line": {"color": colour, "width": 1.2}}
                | {"hovertemplate": f"{hover}, {menu.describe(signal, statistic).title} %{{x:.4~g}}<extra></extra>"}
            )
            shown.append(values[good])
            # A logarithmic axis has no place for these, so they go on the panel's edges.
            for what, marked, edge, marker in (
                ("zero", values == 0, 0.0, {"symbol": "triangle-left", "color": colour, "size": 7}),
                ("non-finite", broken | np.isinf(values), 1.0, {"symbol": "x", "color": ALARM, "size": 7}),
            ):
                if marked.any() and statistic != "absmax":
                    points = {"x": [edge] * marked.sum(), "y": y[marked].tolist(), "text": text[marked].tolist()}
                    legend = all(trace["name"] != what for trace in data)
                    data.append(
                        dots
                        | points
                        | {"name": what, "xaxis": rim, "marker": marker, "cliponaxis": False, "legendgroup": what}
                        | {"hovertemplate": f"{hover}: {what}<extra></extra>", "showlegend": legend}
                    )
        axes[f"xaxis{on[1:]}"] = log_axis(title, np.concatenate(shown), 2, 3, domain=domain)
        axes[f"xaxis{rim[1:]}"] = {"overlaying": on, "range": [0, 1], "visible": False, "fixedrange": True}
    return figure(
        f"<b>Depth profile</b> at step {timeline.steps[at]}",
        data,
        {"rows": [[layer, layer] for layer in order]},
        height=_height(timeline),
        shapes=shapes,
        yaxis=row_axis(labels, showgrid=False, anchor=f"x{panels[0]}".removesuffix("1") if panels else "x"),
        **axes,
    )
