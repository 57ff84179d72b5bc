"""Keeps bulky records frequent in a short run and small in a long one."""


class Thinning:
    """Says which samples keep a bulky record.

    All do until ``allowance_bytes`` are spent. After that the gap doubles with each further half allowance, so each
    doubling of the run's length costs half an allowance.
    """

    def __init__(self, allowance_bytes: int) -> None:
        self._allowance = allowance_bytes
        self._spent = 0
        self._passed: int | None = None

    def due(self) -> bool:
        """Whether this sample keeps the record. Ask once a sample. The first always does."""
        doublings = max(0, 2 * self._spent // self._allowance - 1)
        if self._passed is None or (self._passed + 1).bit_length() > doublings:
            self._passed = 0
            return True
        self._passed += 1
        return False

    def spent(self, nbytes: int) -> None:
        """Count a record that was written."""
        self._spent += nbytes
