"""Renders one run's report.html. Charts have a bounded number of bins and rows, so the file stays small."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dtnd.agent.record import RunRecord
from dtnd.scenario.network import Network
from dtnd.scenario.units import format_bytes
from dtnd.study import formatting, series, svg
from dtnd.study.contacts import ContactArray, build_contact_array, count_open_contacts
from dtnd.study.delivery_table import DeliveryTable
from dtnd.study.outages import OutageOverlay
from dtnd.study.results import Summary
from dtnd.study.templating import render_template

BIN_COUNT = 432
MAX_LINK_ROWS = 48
MAX_NODE_ROWS = 16
MAX_LEARNERS = 8
"""Above this many learning nodes, the report shows only aggregates."""
MAX_TABLE_ROWS = 500

_UP_COLOUR, _MISSED_COLOUR, _UNPLANNED_COLOUR = svg.COLOURS[:3]
_BUFFER_COLOUR = "#7d93b2"
_STATE_COLOURS = {"NC": "#bfe3d0", "DC": "#56b4e9", "PC": "#f0b429", "C": "#c8321e"}
"""Smart-DTN-CC's states in order of severity. A bin that spans several states shows the most severe."""


def _select_link_rows(network: Network) -> dict[str, tuple[int, int]]:
    """Return (sender, receiver) by row label, stopping once there are more than MAX_LINK_ROWS.

    Each link direction has a row, except that directions with identical contacts share one.
    """
    planned, actual, rows = network.planned, network.actual, {}
    for sender, receiver in sorted(planned.timelines.keys() | actual.timelines.keys()):
        is_symmetric = all(
            [w[:2] for w in plan[sender, receiver].windows] == [w[:2] for w in plan[receiver, sender].windows]
            for plan in (planned, actual)
        )
        if not is_symmetric or sender < receiver:
            arrow = "↔" if is_symmetric else "→"
            rows[f"{network.names[sender]} {arrow} {network.names[receiver]}"] = sender, receiver
        if len(rows) > MAX_LINK_ROWS:
            break
    return rows


def _build_contact_charts(
    network: Network, bin_edges: series.FloatArray, shown_records: Sequence[RunRecord], outages: OutageOverlay
) -> list[svg.Chart]:
    """Chart planned and actual contacts per link, or per node of `shown_records` in a large network."""
    actual = build_contact_array(network.actual)
    planned = actual if network.planned is network.actual else build_contact_array(network.planned)
    rows: dict[str, tuple[int, int | None]] = dict(_select_link_rows(network))
    total_charts, note = [], ""
    if len(rows) > MAX_LINK_ROWS:
        rows = {network.names[record.node]: (record.node, None) for record in shown_records}
        note = f"Each row shows when a node has any link up, for {len(rows)} of {len(network.nodes)} nodes."
        plans = {"actual": actual} | ({} if planned is actual else {"planned": planned})
        totals = {name: count_open_contacts(contacts, bin_edges) for name, contacts in plans.items()}
        total_charts.append(
            svg.build_line_chart("Open one-way contacts", bin_edges[1:], totals, width=svg.FULL_WIDTH)
        )

    def compute_uptime(contacts: ContactArray, sender: int, receiver: int | None) -> series.FloatArray:
        """Return the fraction of each bin in which the link is up. A `receiver` of None matches any."""
        is_selected = (contacts["sender"] == sender) & (receiver is None or contacts["receiver"] == receiver)
        return count_open_contacts(contacts[is_selected], bin_edges).clip(max=1)

    canvas = svg.Canvas(svg.Axis.from_duration(bin_edges[-1]), svg.ROW_HEIGHT * len(rows))
    legend = {"up as planned": _UP_COLOUR}
    if planned is not actual:
        legend |= {"planned, but down": _MISSED_COLOUR, "up, but not planned": _UNPLANNED_COLOUR}
    for index, (name, nodes) in enumerate(rows.items()):
        planned_uptime, actual_uptime = compute_uptime(planned, *nodes), compute_uptime(actual, *nodes)
        baseline = canvas.start_row(index, name)
        for uptime, colour, label in (
            ((planned_uptime > actual_uptime) * planned_uptime, _MISSED_COLOUR, "planned, but down"),
            ((actual_uptime > planned_uptime) * actual_uptime, _UNPLANNED_COLOUR, "up, but not planned"),
            (np.minimum(planned_uptime, actual_uptime), _UP_COLOUR, "up"),
        ):
            canvas.draw_bars(bin_edges, 14 * uptime, baseline, colour, f"{name}: {label}")
        for number in filter(None, nodes):
            heights = 14 * np.maximum(planned_uptime, actual_uptime)
            legend |= outages.draw_outages(canvas, network.names[number], heights, baseline)
    note += " A bar's height is the fraction of its time interval in which the link was up."
    return [canvas.build_chart("Contacts", legend, note), *total_charts] if rows else []


def _build_buffer_charts(
    network: Network,
    records: Sequence[RunRecord],
    shown_records: Sequence[RunRecord],
    bin_edges: series.FloatArray,
    outages: OutageOverlay,
) -> list[svg.Chart]:
    """Chart buffer occupancy and congestion state for `shown_records`, plus a total if nodes are omitted."""
    title = "Buffer occupancy and congestion state"
    canvas = svg.Canvas(svg.Axis.from_duration(bin_edges[-1]), 58 * len(shown_records))
    severities = {state: severity for severity, state in enumerate(_STATE_COLOURS, 1)}
    state_legend = {formatting.expand_abbreviation(state): colour for state, colour in _STATE_COLOURS.items()}
    legend = {"stored bytes": _BUFFER_COLOUR}
    for index, record in enumerate(shown_records):
        name, samples, baseline = network.names[record.node], record.samples, canvas.top + 58 * index + 44
        used_bytes = series.bin_peaks(samples, (sample.used for sample in samples), bin_edges)
        capacity, peak = network.nodes[name].buffer, used_bytes.max()
        # Below 10% occupancy, scale to the peak: scaled to the capacity, the curve would look flat.
        full_scale = capacity if peak * 10 >= capacity or not peak else peak
        scale_label = (
            f"{format_bytes(capacity)} buffer" if full_scale == capacity else f"peak {format_bytes(peak)}"
        )
        canvas.draw_text(canvas.left - 8, baseline - 26, name, css_class="name")
        canvas.draw_text(canvas.left - 8, baseline - 11, scale_label)
        canvas.draw_path(f"M{canvas.left} {baseline}v-40H{canvas.right}v40", name, fill=f"{_BUFFER_COLOUR}1c")
        heights = (40 * used_bytes / full_scale).clip(max=40)
        canvas.draw_bars(bin_edges, heights, baseline, _BUFFER_COLOUR, f"{name}: peak {format_bytes(peak)}")
        max_severity = series.bin_peaks(samples, (severities.get(s.state, 0) for s in samples), bin_edges)
        for severity, (label, colour) in enumerate(state_legend.items(), 1):
            canvas.draw_bars(
                bin_edges, 7.0 * (max_severity == severity), baseline + 8, colour, f"{name}: {label}"
            )
        if max_severity.any():
            legend |= state_legend
        legend |= outages.draw_outages(canvas, name, np.full(BIN_COUNT, 7.0), baseline + 8)
        outages.draw_outages(canvas, name, np.full(BIN_COUNT, 40.0), baseline, is_translucent=True)
    if len(shown_records) == len(records):
        return [canvas.build_chart(title, legend)]
    total = series.sample_stored_bytes(records, bin_edges[1:])
    note = f"{len(shown_records)} of {len(records)} nodes: those with faults, or the most drops or relays."
    return [
        canvas.build_chart(title, legend, note),
        svg.build_line_chart(
            "Stored bytes, all nodes",
            bin_edges[1:],
            {"stored": total},
            svg.Axis.from_values([total], "B"),
            svg.FULL_WIDTH,
        ),
    ]


def _build_traffic_chart(
    network: Network, deliveries: DeliveryTable, summary: Summary, bin_edges: series.FloatArray
) -> svg.Chart:
    """Chart the cumulative counts of offered, created and delivered messages."""
    created = series.bin_created(deliveries, bin_edges)
    counts = {
        "offered": created if summary.offered == summary.created else series.bin_offered(network, bin_edges),
        "created": created,
        "delivered": series.bin_delivered(deliveries, bin_edges)[0],
    }
    totals = {name: np.concatenate([[0], count.cumsum()]) for name, count in counts.items()}
    y_axis = svg.Axis.from_values(list(totals.values()), is_integer=True)
    colours = {"offered": "#999999", "created": svg.COLOURS[0], "delivered": svg.COLOURS[2]}
    return svg.build_line_chart("Cumulative messages", bin_edges, totals, y_axis, svg.FULL_WIDTH, colours)


def _build_latency_charts(
    deliveries: DeliveryTable, summary: Summary, bin_edges: series.FloatArray
) -> list[svg.Chart]:
    """Chart the latency histogram and the mean latency over time, if anything was delivered."""
    if summary.latency_max_s is None:
        return []
    latency_edges = np.linspace(0, summary.latency_max_s or 1, 41)
    latencies = (chunk.latency.clip(min=0) for chunk in deliveries.iterate_delivered())
    counts = sum((np.histogram(chunk, latency_edges)[0] for chunk in latencies), np.zeros(40))
    means = series.bin_delivered(deliveries, bin_edges)[1]
    return [
        svg.build_bar_chart(
            "Latency histogram", latency_edges, counts, svg.Axis.from_values([counts], is_integer=True)
        ),
        svg.build_bar_chart(
            "Mean latency by delivery time", bin_edges, means, svg.Axis.from_duration(np.nanmax(means) * 1.04)
        ),
    ]


def _build_q_value_charts(records: Sequence[RunRecord], times: series.FloatArray) -> list[svg.Chart]:
    """Return one chart per state, with a line for each action's Q-value averaged over `records`."""
    states: dict[str, dict[str, series.FloatArray]] = defaultdict(dict)
    for key, values in series.sample_q_values(records, times).items():
        state, _, action = map(formatting.expand_abbreviation, key.partition("/"))
        states[state][action] = values
    colours = svg.assign_colours(sorted({action for actions in states.values() for action in actions}))
    return [
        svg.build_line_chart(f"Q-values in state {state}", times, states[state], colours=colours)
        for state in list(states)[:MAX_NODE_ROWS]
    ]


def _build_learning_section(
    network: Network, records: Sequence[RunRecord], times: series.FloatArray
) -> dict[str, object]:
    """Return the template values of the report's Learning section; empty if no node learns."""
    if not (learners := series.select_learner_records(records)):
        return {}
    rewards = {network.names[record.node]: series.sample_reward(record, times) for record in learners}
    node_charts = {}
    if len(learners) > MAX_LEARNERS:
        curves = np.array(list(rewards.values()))
        rewards = {"mean": curves.mean(axis=0), "minimum": curves.min(axis=0), "maximum": curves.max(axis=0)}
    elif len(learners) > 1:
        node_charts = {network.names[r.node]: _build_q_value_charts([r], times) for r in learners}
    return {
        "reward_chart": svg.build_line_chart(
            "Cumulative reward per node", times, rewards, width=svg.FULL_WIDTH
        ),
        "q_charts": _build_q_value_charts(learners, times),
        "q_charts_by_node": {name: charts for name, charts in node_charts.items() if charts},
    }


def _tabulate_nodes(network: Network, summary: Summary) -> formatting.Table:
    header = ["node", "router", "controller", "buffer", "peak", "received", "relayed", "dropped", "stored"]
    rows = [
        [
            name,
            network.nodes[name].router,
            network.nodes[name].congestion,
            *map(format_bytes, (network.nodes[name].buffer, node.peak_bytes)),
            *(f"{count:,}" for count in (node.received, node.relayed, node.dropped, node.stored)),
        ]
        for name, node in summary.nodes.items()
    ]
    return formatting.Table(header, rows)


def render_report(
    network: Network, records: Sequence[RunRecord], deliveries: DeliveryTable, summary: Summary
) -> str:
    """Return the run's report as a self-contained HTML document."""
    bin_edges = np.linspace(0, summary.until_s if summary.until_s > 0 else 1, BIN_COUNT + 1)
    outages = OutageOverlay(summary, bin_edges)
    faulty_nodes = {network.nodes[fault.node].id for fault in summary.faults}
    ranked_records = sorted(
        records, key=lambda r: (r.node not in faulty_nodes, -r.counters.dropped.total(), -r.counters.relayed)
    )
    shown_records = sorted(ranked_records[:MAX_NODE_ROWS], key=lambda record: record.node)
    algorithms = sorted({f"{node.router} with {node.congestion}" for node in network.nodes.values()})
    return render_template(
        "run.html",
        summary=summary,
        subtitle=f"{formatting.describe_run(summary)}; {len(network.nodes)} nodes; "
        + ", ".join(algorithms[:4]),
        metrics=formatting.format_headline_metrics(summary),
        warnings=summary.warnings + formatting.list_integrity_warnings(summary),
        timeline_charts=[
            *outages.build_charts(MAX_LINK_ROWS),
            *_build_contact_charts(network, bin_edges, shown_records, outages),
            *_build_buffer_charts(network, records, shown_records, bin_edges, outages),
            _build_traffic_chart(network, deliveries, summary, bin_edges),
        ],
        latency_charts=_build_latency_charts(deliveries, summary, bin_edges[::6]),
        counters={
            "Dropped copies by reason": summary.dropped,
            "Control messages sent": summary.control_sent,
            "Congestion controller actions": summary.actions,
        },
        expand_abbreviation=formatting.expand_abbreviation,
        learning=_build_learning_section(network, records, bin_edges[::3]),
        tables={
            "Faults": formatting.tabulate_faults(summary),
            "Timing deviations": formatting.tabulate_deviations(summary),
            "Bundles outside the scenario's traffic": formatting.tabulate_applications(summary),
            "Link measurements": formatting.tabulate_links(summary),
            "Sources": formatting.tabulate_sources(summary),
            "Nodes": _tabulate_nodes(network, summary),
        },
        max_rows=MAX_TABLE_ROWS,
    )
