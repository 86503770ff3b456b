from tests.support.sandbox import site  # noqa: F401
