"""A limit that tenants share, in which large requests cannot crowd out small ones."""

from collections import Counter

SMALL_PART = 8  # small requests are sure of an eighth of their tenant's share


class Quota:
    """Anyone may fill it to its limit. Nothing is taken back, so a promise is kept beyond that:

    a tenant always gets its equal share, and its small requests always get their part of it.
    Whoever is over its share gets no more until the total is below the limit again.
    """

    def __init__(self, limit: int, tenants: int) -> None:
        self.limit, self.used = limit, 0
        self._share = max(1, limit // tenants)
        self._held: Counter[tuple[str, bool]] = Counter()  # by tenant, and by being small

    @classmethod
    def within(cls, most: int, tenants: int) -> "Quota":
        """One that holds no more than `most`, even when all its promises are called on."""
        return cls(int(most / (2 - 1 / tenants + 1 / SMALL_PART)), tenants)

    def fits(self, tenant: str, small: bool, size: int) -> bool:
        in_small, in_large = self._held[tenant, True], self._held[tenant, False]
        return (
            self.used + size <= self.limit
            or in_small + in_large + size <= self._share
            or (small and in_small + size <= max(1, self._share // SMALL_PART))
        )

    def add(self, tenant: str, small: bool, size: int) -> None:
        """A negative size gives back."""
        self.used += size
        self._held[tenant, small] += size
