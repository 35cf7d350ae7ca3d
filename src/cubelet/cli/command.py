"""Reads the command line and runs what it names."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from cubelet.cli import export
from cubelet.cli.profile import profile_script
from cubelet.targets import cache


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cubelet",
        description="Show what Cubelet can use here, profile a script, or export a kernel.",
    )
    commands = parser.add_subparsers(dest="command", metavar="command")
    commands.add_parser("devices", help="list the devices, and say why any is missing")
    compiled = commands.add_parser("cache", help="show or clear the cache of compiled kernels")
    compiled.add_argument("action", nargs="?", choices=["clear"], help="remove every entry")
    timed = commands.add_parser("profile", help="run a script, and show the time of each kernel")
    timed.add_argument("-t", "--trace", metavar="FILE", help="also write a trace for Perfetto")
    # One positional, because argparse would drop a '--' that directly follows the script.
    timed.add_argument("script", nargs=argparse.PARSER, help="a Python file, then its arguments")
    about = "write a kernel's code for a program in another language"
    export.add_arguments(commands.add_parser("compile", help=about))
    return parser


def _size(nbytes: int) -> str:
    unit, name = (1 << 20, "MiB") if nbytes >> 20 else (1 << 10, "KiB")
    return f"{nbytes / unit:.1f} {name}" if nbytes >> 10 else f"{nbytes} bytes"


def _cache(*, clear: bool) -> int:
    folder = cache.directory()
    try:
        usage = cache.clear() if clear else cache.usage()
    except OSError as error:
        print(
            f"cubelet: the cache in {folder} could not be {'cleared' if clear else 'read'}: {error}"
            "\n\nhint: CUBELET_CACHE_DIR names another folder",
            file=sys.stderr,
        )
        return 1
    if clear:
        entries = f"{usage.entries} {'entry' if usage.entries == 1 else 'entries'}"
        print(f"removed {entries} ({_size(usage.nbytes)}) from {folder}")
    else:
        print(f"folder   {folder}\nentries  {usage.entries}\nsize     {_size(usage.nbytes)}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status. A missing device is something to report, not a failure."""
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    # argparse takes no more positional arguments once an option has come between them.
    if options.command == "compile" and not any(each.startswith("-") for each in rest):
        options.arguments += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    match options.command:
        case "devices":
            from cubelet.cli.devices import show_devices  # rich is slow to import.

            show_devices()
        case "cache":
            return _cache(clear=options.action == "clear")
        case "profile":
            script, *rest = options.script[options.script[0] == "--" :]
            return profile_script(script, rest, options.trace)
        case "compile":
            return export.export_kernel(options)
        case _:
            parser.print_help()
    return 0
