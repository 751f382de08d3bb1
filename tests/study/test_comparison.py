"""Comparisons: confidence intervals, paired seeds, the result cache, episodes and study files."""

import pytest

import dtnd
from dtnd.errors import UserError
from dtnd.study.compare import dependencies, output
from dtnd.study.compare.comparison import estimate_mean, run_comparison
from dtnd.study.compare.experiment import Experiment, find_built_in_studies, parse_vary, read_study
from dtnd.study.compare.validation import validate_cases
from dtnd.study.compare.workers import Workers

SHORT_RUN = {
    "duration": "4h",
    "periodic.gap": 2000,
    "traffic.0.interval": [1, 600],
    "defaults.buffer": "500 kB",
}


def make_experiment(**keys):
    return Experiment(
        **{"title": "t", "scenario": "earth-mars-periodic", "set": SHORT_RUN, "seeds": 2} | keys
    )


def test_the_confidence_interval_uses_students_t():
    # t(0.975, 3) is 3.182, and the standard error of 1, 2, 3, 4 is 0.6455.
    assert estimate_mean([1, 2, None, 3, 4]) == pytest.approx((2.5, 0.4457, 4.5543, 4), abs=1e-4)
    assert estimate_mean([7]) == (7, None, None, 1)
    assert estimate_mean([None]) == (None, None, None, 0)


def test_parse_vary_keeps_commas_inside_brackets_and_quotes():
    varied = parse_vary(['a=["1s","100s"], [2, 3]', "b=4 MB,'x,y',{c=1,d=2},0.5"])
    assert varied == {"a": [["1s", "100s"], [2, 3]], "b": ["4 MB", "x,y", {"c": 1, "d": 2}, 0.5]}


@pytest.mark.parametrize("text", ["a", "=1", "a=", "a=1,,2", "a=[1,2"])
def test_parse_vary_rejects_malformed_assignments(text):
    with pytest.raises(UserError, match="write KEY=A,B"):
        parse_vary([text])


def test_runs_match_the_simulator_and_differences_are_paired(tmp_path):
    routers = ["cgr", "epidemic"]
    comparison = run_comparison(
        make_experiment(vary={"defaults.router": routers}, first_seed=5), Workers(), tmp_path
    )
    expected_relayed = [
        [
            dtnd.simulate("earth-mars-periodic", seed=s, overrides=SHORT_RUN | {"defaults.router": r}).relayed
            for s in (5, 6)
        ]
        for r in routers
    ]
    assert [row.get_values("relayed") for row in comparison.rows] == expected_relayed
    assert comparison.rows[0].baseline is None
    assert comparison.rows[1].estimate_difference("relayed") == estimate_mean(
        [b - a for a, b in zip(*expected_relayed, strict=True)]
    )
    assert all(0 < share <= 1 for row in comparison.rows for share in row.get_values("bound_bytes_share"))


def test_cached_runs_are_reused_only_for_the_same_scenario_and_code(tmp_path, monkeypatch):
    def raise_interrupt(finished_count):
        if finished_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_comparison(make_experiment(), Workers(), tmp_path, on_progress=raise_interrupt)
    resumed = run_comparison(make_experiment(), Workers(), tmp_path)
    assert resumed.reused_count == 1
    for file in tmp_path.iterdir():
        file.write_text(file.read_text()[:20])
    recomputed = run_comparison(make_experiment(), Workers(), tmp_path)
    assert (recomputed.reused_count, recomputed.to_plain()) == (0, resumed.to_plain())
    for change in ({"links.0.delay": 200}, {"nodes.sat0.congestion": "none"}):
        assert (
            run_comparison(make_experiment(set=SHORT_RUN | change, seeds=1), Workers(), tmp_path).reused_count
            == 0
        )
    monkeypatch.setattr(dependencies, "hash_dtnd_sources", lambda: "edited")
    assert run_comparison(make_experiment(seeds=1), Workers(), tmp_path).reused_count == 0


def test_each_episode_starts_from_the_previous_learned_state(tmp_path):
    overrides = SHORT_RUN | {"defaults.congestion": "smart-paper"}
    two_episodes = run_comparison(
        make_experiment(set=overrides, seeds=1, episodes=2), Workers(), tmp_path / "a"
    )
    first, second = (row.runs[0]["series"] for row in two_episodes.rows)
    assert first != second and two_episodes.rows[1].baseline is two_episodes.rows[0]
    extended = run_comparison(make_experiment(set=overrides, seeds=1, episodes=3), Workers(), tmp_path / "a")
    uncached = run_comparison(make_experiment(set=overrides, seeds=1, episodes=3), Workers(), tmp_path / "b")
    assert extended.reused_count == 2 and extended.rows[2].runs == uncached.rows[2].runs


def test_an_invalid_case_is_rejected_before_any_run(tmp_path):
    with pytest.raises(UserError, match=r"case 'epidemik'.*did you mean 'epidemic'"):
        run_comparison(make_experiment(vary={"defaults.router": ["cgr", "epidemik"]}), Workers(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_study_file_produces_baselines_plots_and_escaped_output(tmp_path):
    (tmp_path / "study.toml").write_text("""
        title = "<b>$"
        scenario = "earth-mars-periodic"
        seeds = 2
        within = ["case"]
        set.defaults.congestion = "smart-paper"
        vary.defaults.settings.smart-paper.gamma = [0.1, 0.5, 0.9]
        cases = [{ name = "=$a$" }, { name = "b", set.defaults.router = "epidemic" }]
        plots = [
            { figure = "goodput", against = "defaults.settings.smart-paper.gamma" },
            { series = "q-values", only = { case = "b", "defaults.settings.smart-paper.gamma" = 0.5 } },
        ]
    """)
    comparison = run_comparison(
        read_study(str(tmp_path / "study.toml"), SHORT_RUN, seeds=1), Workers(), tmp_path / "runs"
    )
    assert [row.baseline and row.baseline.case.name for row in comparison.rows[2:5]] == [
        "=$a$, gamma 0.1",
        None,
        "b, gamma 0.1",
    ]
    output.write_comparison(tmp_path, comparison)
    assert len(list(tmp_path.glob("plots/*.pdf"))) == 2
    assert "<h1>&lt;b&gt;$</h1>" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "runs.csv").read_text().splitlines()[1].startswith("\"'=$a$")


def test_overriding_a_key_that_distinguishes_cases_is_rejected():
    with pytest.raises(UserError, match="differ in this key"):
        read_study("episodes", {"defaults.router": "cgr"})


@pytest.mark.slow
@pytest.mark.parametrize("name", find_built_in_studies())
def test_every_case_of_a_built_in_study_can_run(name):
    seeds, _ = validate_cases(read_study(name, {"duration": "4h"}), "sim", Workers(), ["study", name])
    assert len(seeds) == read_study(name).seeds
