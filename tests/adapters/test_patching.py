"""`patched`, with which the adapters replace methods of a framework."""

import abc
import sys
import types

import pytest

from reprieve import ReprieveError
from reprieve.pytorch.framework import patched, skip


@pytest.fixture
def library(monkeypatch):
    """`library(name, **methods)` makes a package of version 1.2, and returns its class `Base`."""

    def library(name, **methods):
        module = types.ModuleType(name)
        module.__version__ = "1.2"
        monkeypatch.setitem(sys.modules, name, module)
        return type("Base", (abc.ABC,), {"__module__": f"{name}.base", **methods})

    return library


def test_a_replacement_gets_the_original_and_is_undone(library):
    target = library("engine", run=lambda self, x: x + 1)()
    with patched(target, run=lambda original, x: 10 * original(x)):
        with patched(target, run=skip):
            assert target.run(1) is None
        assert target.run(1) == 20
    assert (target.run(1), vars(target)) == (2, {})


@pytest.mark.parametrize("mixin_first", [False, True])
def test_a_missing_method_names_the_library_and_patches_nothing(library, mixin_first):
    bases = [library("engine", run=skip), library("mixins")]
    if mixin_first:
        bases.reverse()
    target = type("Subclass", tuple(bases), {"run": skip})()
    missing = pytest.raises(ReprieveError, match=r"^engine 1\.2 has no Base\.stop")
    with missing, patched(target, run=skip, stop=skip):
        pass
    assert vars(target) == {}


def test_a_missing_function_names_its_module(library):
    library("engine")
    missing = pytest.raises(ReprieveError, match=r"^engine 1\.2 has no engine\.loops\.run")
    with missing, patched(types.ModuleType("engine.loops"), run=skip):
        pass
