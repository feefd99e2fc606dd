from tests.speed.conftest import chip, settings

__all__ = ["chip", "settings"]
