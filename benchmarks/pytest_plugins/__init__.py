"""The pytest plugin beside pytest-memray."""
