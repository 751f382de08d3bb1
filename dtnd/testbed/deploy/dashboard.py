"""Generates the Grafana dashboard. Its JSON is committed, so that only changing it needs Grafana's SDK.

python -m dtnd.testbed.deploy.dashboard
"""

from itertools import count
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as common_model, dashboard as model

from dtnd.testbed.deploy.software import DASHBOARD_FILE, find_asset_directory

DASHBOARD_PATH = find_asset_directory("compose") / DASHBOARD_FILE

_DATA_SOURCE = common_model.DataSourceRef(type_val="prometheus", uid="prometheus")
_NODE_SELECTOR = '{node=~"$node"}'
_STATES = {1: ("NC", "green"), 2: ("DC", "yellow"), 3: ("PC", "orange"), 4: ("C", "red")}


def _configure_panel(
    panel: Any, title: str, description: str, size: tuple[int, int], queries: dict[str, str]
) -> Any:
    """Set the common options of `panel`. `size` is (width, height); `queries` maps legends to PromQL."""
    panel.title(title).description(description).datasource(_DATA_SOURCE).span(size[0]).height(size[1])
    for letter, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend))
    return panel


def _build_stat(
    title: str, description: str, unit: str, expression: str, is_red_if_nonzero: bool = False
) -> Any:
    steps = [model.Threshold(color="green"), *[model.Threshold(value=1, color="red")] * is_red_if_nonzero]
    return (
        _configure_panel(stat.Panel(), title, description, (4, 4), {title: expression})
        .unit(unit)
        .graph_mode(common_model.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def _build_chart(title: str, description: str, unit: str, queries: dict[str, str], width: int = 8) -> Any:
    legend = common.VizLegendOptions().show_legend(True).display_mode(common_model.LegendDisplayMode.LIST)
    panel = _configure_panel(timeseries.Panel(), title, description, (width, 8), queries)
    return panel.unit(unit).fill_opacity(8).show_points(common_model.VisibilityMode.NEVER).legend(legend)


def _build_timeline(
    title: str, description: str, queries: dict[str, str], values: dict[int, tuple[str, str]]
) -> Any:
    names = {
        str(n): model.ValueMappingResult(text=name, color=colour) for n, (name, colour) in values.items()
    }
    return (
        _configure_panel(statetimeline.Panel(), title, description, (12, 8), queries)
        .mappings([model.ValueMap(options=names)])
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED))
        .merge_values(True)
        .legend(common.VizLegendOptions().show_legend(False))
    )


def _build_sum_query(name: str, by: str = "") -> str:
    """Return PromQL that sums the counter `dtnd_NAME_total` of the selected nodes, grouped `by` a label."""
    return f"sum{f' by ({by}) ' if by else ''}(dtnd_{name}_total{_NODE_SELECTOR})"


def _build_rows() -> dict[str, list[Any]]:
    """Return the panels of each dashboard row, by row title."""
    state = " or ".join(
        f'{number} * max by (node) (dtnd_congestion_state{{node=~"$node",state="{name}"}} == 1)'
        for number, (name, _) in _STATES.items()
    )
    latency = f"sum by (le) (dtnd_delivery_latency_seconds_bucket{_NODE_SELECTOR})"
    notifications = 'sum by (node, kind) (dtnd_control_messages_sent_total{node=~"$node",kind=~"icn|dcn"})'
    lateness = f"sum by (node, le) (rate(dtnd_shaper_lateness_seconds_bucket{_NODE_SELECTOR}[5m]))"
    offered, delivered = "sum(dtnd_traffic_offered_total)", "sum(dtnd_traffic_delivered_total)"
    return {
        "Now": [
            _build_stat("Scenario clock", "Since time zero.", "dthms", "max(dtnd_scenario_time_seconds)"),
            _build_stat("Links up", "Each direction is counted separately.", "none", "sum(dtnd_link_up)"),
            _build_stat(
                "Delivered, live nodes",
                "Delivered over offered, as counted by the reachable nodes. A source that is down is "
                "omitted, which raises the ratio. `dtnd gather` gives the run's delivery ratio.",
                "percentunit",
                f"{delivered} / clamp_min({offered}, 1)",
            ),
            _build_stat("Stored", "Bundle copies in all buffers.", "none", "sum(dtnd_buffer_bundles)"),
            _build_stat(
                "Targets down",
                "Nodes and shapers whose scrape fails.",
                "none",
                'sum(1 - up{job=~"dtnd.*"})',
                is_red_if_nonzero=True,
            ),
            _build_stat(
                "Alerts",
                "Alerts that are firing.",
                "none",
                'count(ALERTS{alertstate="firing"}) or vector(0)',
                is_red_if_nonzero=True,
            ),
        ],
        "Contacts and buffers": [
            _build_timeline(
                "Links",
                "When each direction is open.",
                {"{{node}} → {{neighbour}}": f"dtnd_link_up{_NODE_SELECTOR}"},
                {0: ("closed", "transparent"), 1: ("open", "blue")},
            ),
            _build_timeline(
                "Congestion state",
                "Non-congested, decrease-congested, prospective-congested or congested.",
                {"{{node}}": state},
                _STATES,
            ),
            _build_chart(
                "Buffer occupancy",
                "Stored payload bytes divided by the buffer capacity.",
                "percentunit",
                {"{{node}}": f"dtnd_buffer_used_bytes{_NODE_SELECTOR} / dtnd_buffer_capacity_bytes"},
                12,
            )
            .min(0)
            .max(1),
            _build_chart(
                "In flight",
                "Payload bytes sent and not yet acknowledged.",
                "decbytes",
                {"{{node}} → {{neighbour}}": f"dtnd_link_in_flight_bytes{_NODE_SELECTOR}"},
                12,
            ),
        ],
        "Delivery": [
            _build_chart(
                "Offered and delivered",
                "Cumulative scenario messages at the reachable nodes. Offered is what those sources "
                "would have sent unthrottled.",
                "none",
                {
                    name: _build_sum_query(f"traffic_{name}")
                    for name in ("offered", "created", "delivered", "refused", "throttled")
                },
            ),
            _build_chart(
                "Latency",
                "From creation to arrival, in scenario time, since each node started.",
                "s",
                {
                    "median": f"histogram_quantile(0.5, {latency})",
                    "95th percentile": f"histogram_quantile(0.95, {latency})",
                },
            ),
            _build_chart(
                "Drops by reason",
                "Cumulative count of dropped bundle copies.",
                "none",
                {"{{reason}}": _build_sum_query("bundles_dropped", "reason")},
            ),
        ],
        "Congestion control": [
            _build_chart(
                "Actions",
                "Cumulative count of congestion controller actions.",
                "none",
                {"{{action}}": _build_sum_query("congestion_actions", "action")},
            ),
            _build_chart(
                "Q-values",
                "Each learner's expected return for a state and an action.",
                "none",
                {"{{node}}: {{state}}, {{action}}": f"dtnd_congestion_q_value{_NODE_SELECTOR}"},
            ),
            _build_chart(
                "ICN and DCN",
                "Cumulative count of increased and decreased congestion notifications sent.",
                "none",
                {"{{node}} {{kind}}": notifications},
            ),
        ],
        "Testbed": [
            _build_chart(
                "Shaper lateness",
                "The 99th percentile, in real time. Results are valid while it is under 0.25 s.",
                "s",
                {"{{node}}": f"histogram_quantile(0.99, {lateness})"},
            ),
            _build_chart(
                "Packets dropped by shapers",
                "Cumulative count.",
                "none",
                {"{{reason}}": _build_sum_query("shaper_dropped_packets", "reason")},
            ),
            _build_chart(
                "Datagrams rejected by nodes",
                "Cumulative count.",
                "none",
                {"{{reason}}": _build_sum_query("datagrams_rejected", "reason")},
            ),
        ],
    }


def build_dashboard() -> str:
    """Return the dashboard as JSON."""
    nodes = (
        dashboard.QueryVariable("node")
        .datasource(_DATA_SOURCE)
        .query('label_values(up{job=~"dtnd.*"}, node)')
        .refresh(model.VariableRefresh.ON_DASHBOARD_LOAD)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )
    builder = (
        dashboard.Dashboard("dtnd")
        .uid("dtnd")
        .refresh("5s")
        .time("now-5m", "now")
        .with_variable(nodes)
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
    )
    panel_ids = count(1)
    for title, panels in _build_rows().items():
        builder.with_row(dashboard.Row(title).id(next(panel_ids)))
        for panel in panels:
            builder.with_panel(panel.id(next(panel_ids)))
    return str(JSONEncoder(sort_keys=True, indent=1).encode(builder.build())) + "\n"


if __name__ == "__main__":
    DASHBOARD_PATH.write_text(build_dashboard())
