"""Fills a table whose entries register themselves, so that a new family needs only its own file."""

import importlib
import pkgutil
import sys


def import_modules_of(package: str) -> None:
    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        importlib.import_module(f"{package}.{module.name}")
