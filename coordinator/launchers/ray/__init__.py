"""Ranks on a Ray cluster. Ray itself is imported only when a group is started."""

from .launchers import Ray, RayActors

__all__ = ["Ray", "RayActors"]
