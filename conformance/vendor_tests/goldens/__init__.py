"""Cases that give a golden function of the vendor's and the simulator the same inputs.

The inputs are in the forms that the product uses, which the vendor's tests seldom do.
"""

import functools
import importlib
import pkgutil

from conformance.vendor_tests.goldens.case import Case, declared


@functools.cache
def cases() -> list[Case]:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)  # Importing declares the cases.
    return declared
