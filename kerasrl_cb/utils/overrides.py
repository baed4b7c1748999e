"""Whether a subclass, or an assignment, has replaced one of the package's methods."""

from collections.abc import Callable

_STOCK: set[object] = set()


def stock[Method: Callable[..., object]](method: Method) -> Method:
    """Marks a method for which the package has a faster or another route, until it is replaced."""
    _STOCK.add(method)
    return method


def is_stock(bound_method: object) -> bool:
    return getattr(bound_method, "__func__", None) in _STOCK
