"""Options that several commands share, and the Config that they make."""

from __future__ import annotations

import argparse
from dataclasses import fields
from typing import Any

from ..config import DEFAULT_NAME, LANGUAGES, RUNTIMES, Config


def add_input_arguments(parser: argparse.ArgumentParser, *, files: bool = True) -> None:
    group = parser.add_argument_group("input")
    if files:
        group.add_argument(
            "--yaml", nargs="+", action="extend", metavar="FILE", help="schema files"
        )
        group.add_argument(
            "--aten", action="store_true", help="add the installed PyTorch's operators"
        )
    group.add_argument(
        "--namespace", metavar="NS", help="for names that have none (default: aten)"
    )
    group.add_argument(
        "--rules", action="append", metavar="FILE", help="a rules file; may be repeated"
    )
    group.add_argument(
        "--ops",
        nargs="+" if files else 1,
        action="extend",
        metavar="GLOB",
        help="only the operators that match, such as 'add*' or 'mylib::*'",
    )
    group.add_argument(
        "--keep-going",
        action="store_true",
        help="report faulty entries, go on without them, and exit 1",
    )


def add_rendering_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--lang",
        action="append",
        choices=LANGUAGES,
        help="one language (default: both)",
    )
    group.add_argument(
        "--templates",
        metavar="DIR",
        help="templates that replace ours of the same path",
    )


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "-o", "--output", metavar="DIR", help="the folder (default: generated)"
    )
    group.add_argument(
        "--name", metavar="MODULE", help=f"the files' name (default: {DEFAULT_NAME})"
    )
    add_rendering_arguments(group)
    group.add_argument(
        "--runtime",
        choices=RUNTIMES,
        help="copy the kernels' support code into the output (embed, the default),"
        " or use that of the installed package (import)",
    )
    group.add_argument(
        "--shards", type=int, metavar="N", help="also write the C++ in N parts"
    )
    group.add_argument(
        "--depfile", metavar="FILE", help="write what the output depends on, for Make"
    )
    group.add_argument(
        "--stamp", metavar="FILE", help="touch FILE, and make it the depfile's target"
    )
    group.add_argument("-q", "--quiet", action="store_true", help="print no summary")


def config_from(arguments: argparse.Namespace, **overrides: Any) -> Config:
    given = {f.name: getattr(arguments, f.name, None) for f in fields(Config)}
    settings = {name: value for name, value in given.items() if value is not None}
    return Config(**settings | overrides)


def config_or_aten(arguments: argparse.Namespace) -> Config:
    """For commands that read the installed aten when they are given no input."""
    return config_from(arguments, aten=arguments.aten or not arguments.yaml)
