"""Money is an integer count of 10⁻⁸ dollars. This reads and prints it."""

import re

from skillpurse.errors import UsageError
from skillpurse.text import shorten

DOLLAR = 10**8
MAX_AMOUNT = 2**63 - 1

_AMOUNT = re.compile(r"\$? ?(?P<whole>[0-9]*|[1-9][0-9]{0,2}(?:,[0-9]{3})+(?=\.))(?:\.(?P<fraction>[0-9]*))?")
_FIX = 'Write dollars with a decimal point and no other sign, such as 0.25, "$0.25" or 1500.'


def parse_money(value: object, what: str = "The amount", *, computed: bool = False) -> int:
    """Read decimal dollars exactly, from text or a number. ``what`` names the value in the error.

    A ``computed`` amount, which a program worked out for one call, is rounded up where a typed one is refused.
    """
    if computed and isinstance(value, float):
        value = float(f"{value:.15g}")  # 0.1 + 0.2 is thirty cents, and no more
    text = value.strip() if isinstance(value, str) else _number_as_text(value, computed)
    match = _AMOUNT.fullmatch(text) if len(text) < 100 else None
    if match is None or not (match["whole"] or match["fraction"]):
        raise UsageError(f"{what} is {_shown(value, text)}, which {_fault(text)}.", _FIX)
    fraction = (match["fraction"] or "").rstrip("0")
    if len(fraction) > 8 and not computed:
        raise UsageError(
            f"{what} is {_shown(value, text)}, which is finer than $0.00000001.", "Use at most eight decimals."
        )
    amount = int(match["whole"].replace(",", "") or 0) * DOLLAR + int(fraction[:8].ljust(8, "0")) + (len(fraction) > 8)
    if amount > MAX_AMOUNT:
        raise UsageError(
            f"{what} is {_shown(value, text)}, which is too large.", f"The most is {MAX_AMOUNT // DOLLAR} dollars."
        )
    return amount


def format_money(amount: int) -> str:
    """Dollars with two to eight decimals, and no currency sign."""
    if amount < 0:
        return f"-{format_money(-amount)}"
    digits = str(amount).zfill(9)
    return f"{digits[:-8]}.{digits[-8:-6]}{digits[-6:].rstrip('0')}"


def _shown(value: object, text: str) -> str:
    return shorten(repr(value) if isinstance(value, str) else text, 40)


def _number_as_text(value: object, computed: bool) -> str:
    from decimal import Decimal

    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return repr(value)
    # A float's repr is the decimal that its author typed. That of a subclass, such as NumPy's, may be no number.
    number = Decimal(repr(float(value))) if isinstance(value, float) else Decimal(value)
    if number.is_zero():
        return "0"  # whatever its sign and its exponent
    if computed and number.is_finite() and number > 0 and number.adjusted() < -8:
        return "0.00000001"
    return f"{number:f}" if number.is_finite() and abs(number.adjusted()) < 60 else str(number)


def _fault(text: str) -> str:
    if re.match(r"\$?-\$?[0-9.]", text):
        return "is negative"
    if re.fullmatch(r"\$?[0-9.]*,[0-9,]+", text):
        return "has a comma that could mean decimals or thousands"
    return "is not an amount in dollars"
