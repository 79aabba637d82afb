"""Warn of a model's costly shapes and dtypes. It needs no GPU, and exits with 1 if one matters."""

import argparse
import dataclasses
import json

from pallas_kernels.analysis.preflight.api import target_chip
from pallas_kernels.analysis.preflight.model import check_model
from pallas_kernels.analysis.preflight.rules import roughly
from pallas_kernels.cli import common
from pallas_kernels.workloads import files, reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", type=common.path, help="a Hugging Face config.json, or the folder that holds it"
    )
    parser.add_argument("--chip", help="such as H100, L4 or 'TPU v5e' (default: this machine's, else H100)")
    parser.add_argument("--tokens", metavar="N", help="in one step (default: the file's most, or 8192)")
    parser.add_argument("--dtype", help="in place of the config's")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--fail-above",
        type=float,
        default=2.0,
        metavar="PERCENT",
        help="exit with 1 if a finding costs more of the products' time than this (default: 2)",
    )


def run(options: argparse.Namespace) -> int:
    if not options.fail_above >= 0:
        raise ValueError(f"--fail-above must be a percentage of at least 0, got {options.fail_above}.")
    if options.tokens is None:
        model, tokens = files.read_model_and_tokens(options.config)
    else:
        model, tokens = files.read_model(options.config), reading.size(options.tokens, "--tokens")
    model, chip = files.in_dtype(model, options.dtype, "--dtype"), target_chip(options.chip)
    findings, total = check_model(model, tokens, chip, options.config.name or str(options.config))
    shares = [finding.wasted_microseconds / total for finding in findings]
    fails = any(100 * share > options.fail_above for share in shares)
    if options.json:
        entries = [
            dataclasses.asdict(each) | {"share": share} for each, share in zip(findings, shares, strict=True)
        ]
        summary = {"chip": chip.kind, "tokens": tokens, "microseconds": total, "passes": not fails}
        print(json.dumps(summary | {"findings": entries}, indent=2))
        return int(fails)
    output = common.console()
    for finding, share in zip(findings, shares, strict=True):
        cost = f"{roughly(finding.wasted_microseconds)}, {share:.1%} of the products' time"
        output.print(
            f"{finding.place}\n  {finding.message}\n  Cost: {cost}.\n  Fix: {finding.fix}\n", soft_wrap=True
        )
    count = common.counted(len(findings), "finding") if findings else "No findings"
    output.print(f"{count} at {tokens} tokens on {chip.kind}. The products take about {total:,.0f} µs.")
    return int(fails)
