"""Training the rate controls, and the study that compares them with kernel TCP."""

import csv
import json

import numpy as np
import pytest

from dtnd.errors import UserError
from dtnd.link.rate import classifier, registry
from dtnd.link.rate.path_estimator import TRACE_COLUMNS
from dtnd.study.rate import study, synthetic, traces
from dtnd.study.rate.cases import Case, select_cases
from dtnd.study.rate.path_simulation import PathConfig, simulate_path
from dtnd.study.rate.trial import Measures
from dtnd.system.linux import NET_ADMIN, NET_RAW, SYS_ADMIN, has_capabilities
from tests.support import run_cli


def run_json_command(*arguments, prefix=()):
    return json.loads(run_cli(*arguments, "--json", prefix=prefix, timeout=600, check=True).stdout)


def test_synthetic_data_is_balanced_and_the_shipped_model_classifies_it():
    training, validation, test = synthetic.generate_data_sets(np.random.default_rng(7))
    counts = [np.bincount(part.labels).tolist() for part in (training, validation, test)]
    assert counts == [[5600] * 3, [600] * 3, [600] * 3]
    shipped_classifier = classifier.Classifier.model_validate_json(
        (classifier.WEIGHTS_DIRECTORY / "ensemble-paper.json").read_bytes()
    )
    prediction = shipped_classifier.predict(test.rows)
    assert np.mean(prediction.mean.argmax(1) == test.labels) >= 0.95
    exceedance_ratios = [
        np.mean(prediction.uncertainty > threshold) for threshold in shipped_classifier.thresholds
    ]
    assert exceedance_ratios == pytest.approx([0.5, 0.25, 0.1], abs=0.05)


def test_label_is_the_congestion_one_round_trip_later():
    trace = np.zeros((100, len(TRACE_COLUMNS)))
    trace[:, 0], trace[:, 1] = np.arange(100), np.arange(100) + 10
    trace[50:, TRACE_COLUMNS.index("queue")] = 2
    labels = [0] * 39 + [2] * 50
    assert traces.label_trace(trace).labels.tolist() == labels
    assert traces.label_trace(np.concatenate([trace, trace])).labels.tolist() == labels * 2


@pytest.mark.parametrize("row", ["1,2", ",".join(["nan"] * len(TRACE_COLUMNS)), "x"])
def test_invalid_trace_error_names_the_line(tmp_path, row):
    (path := tmp_path / "trace.csv").write_text(",".join(TRACE_COLUMNS) + f"\n{row}\n")
    with pytest.raises(UserError, match=r"trace\.csv: line 2"):
        traces.read_trace(path)


def test_training_on_an_empty_trace_fails(tmp_path):
    (path := tmp_path / "trace.csv").write_text(",".join(TRACE_COLUMNS) + "\n")
    with pytest.raises(UserError, match="too little training data"):
        traces.train_classifier(1, 0, [path], print)


def test_all_senders_get_the_same_link_and_traffic():
    scenarios = [
        case.build_scenario() for case in select_cases({"delay": ["1s"], "link": ["lossy-drops"]}, [3])
    ]
    assert len(scenarios) == 6
    assert len({json.dumps([s["traffic"], s["links"][0]["actual"]]) for s in scenarios}) == 1
    with pytest.raises(UserError, match="tcp-bbr"):
        select_cases({"sender": ["tcp-brr"]}, [1])


def test_claims_pool_runs_and_exclude_shared_links():
    measurements = {"tcp-reno": (0.5, 10), "tcp-bbr": (0.9, 100), "ensemble": (0.8, 20)}
    results = {
        Case(name, "1s", "steady", seed): Measures(utilisation, utilisation, drops * seed, 0, 0, 0, 0)
        for name, (utilisation, drops) in measurements.items()
        for seed in (1, 2)
    }
    results[Case("ensemble", "1s", "shared", 1)] = Measures(1, 0.3, 999, 0, 0, 0, 0.6)
    summary = study.summarise_results(results)
    assert list(summary["claims"].values()) == pytest.approx([1.6, 1.6, 0.8, -0.1, -0.1])
    assert study.build_tables(summary)[2].rows == [["ensemble 1s", "30%", "60%"]]


@pytest.mark.slow
def test_train_command_writes_the_papers_table_and_figures(tmp_path):
    summary = run_json_command("train", "ensemble-paper", "--out", tmp_path)
    assert summary["accuracy"]["ensemble"] >= 0.95
    assert len(summary["accuracy"]) == 4
    assert len(list(tmp_path.glob("*.svg"))) == 9


@pytest.mark.slow
def test_trace_from_a_testbed_run_trains_a_working_model(tmp_path):
    (scenario := tmp_path / "link.toml").write_text(f"""
        duration = 12
        nodes = {{a = {{}}, b = {{}}}}
        [[links]]
        between = ["a", "b"]
        delay = 0.02
        actual = [{{start = 0, rate = "8 Mbit/s"}}]
        cross_traffic = [{{start = 3, end = 6, rate = "4 Mbit/s"}}]
        rate_control = "ensemble"
        rate_settings.trace = "{tmp_path / "traces"}"
        [[traffic]]
        from = "a"
        to = "b"
        size = 20000
        interval = 0
        count = 700
    """)
    assert run_json_command("run", scenario)["delivered"] > 100
    row_count = len(traces.label_trace(traces.read_trace(tmp_path / "traces" / "a-to-b.csv")).labels)
    assert row_count > 100
    command = "train", "ensemble", "--trace", tmp_path / "traces", "--links", 16, "--out", tmp_path
    weights = (tmp_path / run_json_command(*command)["weights"]).read_text()
    assert (tmp_path / run_json_command(*command)["weights"]).read_text() == weights
    control = registry.create_rate_control(
        "ensemble", registry.Settings(weights=str(tmp_path / "ensemble.json")), 1
    )
    assert simulate_path(PathConfig(((0, 2e6),), 0.02, 96_000, 10), control).utilisation > 0.8


@pytest.mark.slow
@pytest.mark.skipif(
    not has_capabilities(SYS_ADMIN, NET_ADMIN, NET_RAW), reason="network namespaces need root"
)
def test_the_study_runs_on_real_kernels(tmp_path):
    vary = "--vary", "sender=tcp-reno,ensemble", "--vary", "delay=20ms", "--vary", "link=lossy-drops"
    high_priority = "nice", "--adjustment=-10"  # The study rejects runs in which the sender waits for a CPU.
    summary = run_json_command(
        "study", "rate-control", "--seeds", 1, *vary, "--out", tmp_path, prefix=high_priority
    )
    assert [row["sender"] for row in summary["pooled"]] == ["tcp-reno", "ensemble"]
    assert all(0.3 < row["goodput"] < row["utilisation"] < 1.05 for row in summary["pooled"])
    with (tmp_path / "runs.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 2
