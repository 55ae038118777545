"""What a function may do, as far as its instructions tell before it runs."""

import dis
import functools
import itertools
import re
import sys
from types import CodeType
from typing import Any

_ON_GLOBALS = ("_GLOBAL", "_GLOBALS", "_NAME")


def names_in(code: CodeType) -> set[str]:
    """Its own counts, as Python calls a special method without naming it."""
    texts = [each for each in code.co_consts if type(each) is str]
    fields = re.findall(r"\.(\w+)", " ".join(texts)) if "format" in code.co_names else ()
    return {code.co_name, *code.co_names, *texts, *fields}


def globals_in(code: CodeType) -> set[str]:
    return {each.argval for each in _instructions(code) if each.opname.endswith(_ON_GLOBALS)}


def imported_by(code: CodeType, scope: dict[str, Any]) -> list[Any]:
    """The modules of the import statements inside a function."""
    packages = str(scope.get("__package__") or "").split(".")
    prefixes = [packages[:depth] for depth in range(len(packages) + 1)]
    names = [each.argval for each in _instructions(code) if each.opname == "IMPORT_NAME"]
    names += [name.partition(".")[0] for name in names]
    return [sys.modules.get(".".join([*prefix, name]).strip(".")) for name in names for prefix in prefixes]


def compares_identities(code: CodeType) -> bool:
    """Of other things than constants."""
    return "id" in code.co_names or any(then == "IS_OP" and first != "LOAD_CONST" for first, then in _pairs(code))


@functools.lru_cache
def catches(code: CodeType) -> bool:
    """Whether it has a `try`. Python 3.10 starts one with an instruction, and later ones start its handler."""
    return "suppress" in code.co_names or any(
        first == "SETUP_FINALLY" or (first == "PUSH_EXC_INFO" and then != "WITH_EXCEPT_START")
        for first, then in _pairs(code)
    )


def _pairs(code: CodeType) -> list[tuple[str, str]]:
    return list(itertools.pairwise(each.opname for each in _instructions(code)))


@functools.lru_cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
