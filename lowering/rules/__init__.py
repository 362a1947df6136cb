"""Lowering rules, one module for each family of operators. Importing this registers them all."""

from latebind.lowering.discovery import import_modules_of

import_modules_of(__name__)
