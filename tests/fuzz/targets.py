"""Fuzzes one target under atheris, which `pip install atheris` provides:

    python -m tests.fuzz.targets NAME CORPUS_DIRECTORY -max_total_time=600

A failing input is written to the working directory. Add its regression test to test_findings.py.
"""

import logging
import sys
from pathlib import Path


def load_targets():
    """Return `{name: (fuzz function, seed builder)}`. Imports are deferred for atheris to instrument."""
    from tests.fuzz import nodes, parsers

    return {
        "bundle": (parsers.fuzz_bundle, parsers.build_bundle_seeds),
        "ltp": (parsers.fuzz_ltp_segment, parsers.build_segment_seeds),
        "control": (parsers.fuzz_control_message, parsers.build_message_seeds),
        "tcpcl": (parsers.fuzz_tcpcl_stream, parsers.build_stream_seeds),
        "plans": (parsers.fuzz_plan_file, parsers.build_plan_seeds),
        **{
            name: (getattr(nodes, f"fuzz_{name}"), nodes.build_script_seeds)
            for name in ("links", "blocks", "algorithms", "applications")
        },
    }


def main(name, corpus_directory, *options):
    import atheris

    logging.disable()
    with atheris.instrument_imports(include=["dtnd"]):
        target, build_seeds = load_targets()[name]
        Path(corpus_directory).mkdir(exist_ok=True)
        for index, seed in enumerate(build_seeds()):
            Path(corpus_directory, f"seed-{index}").write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus_directory, "-rss_limit_mb=600", "-max_len=2048", *options], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
