"""The JIT decorator."""

from numba.core import caching

from cbirfw.parallel.jit import jit_compile


def double_number(number):
    return 2 * number


def test_jit_compile_works_without_writable_cache_directory(monkeypatch):
    def raise_permission_error(self):
        raise PermissionError

    assert jit_compile(double_number).stats.cache_path
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert jit_compile(double_number)(21) == 42
