"""Invoices, and the steps by which a user pays one."""

from collections.abc import Callable
from itertools import count

from headrace.pubsub.telegram.testing._chats import Chats, nested
from headrace.pubsub.telegram.testing._http import Json, bad_request

_REQUIRED = ("title", "description", "payload", "currency", "prices")


class Payments:
    """One bot's. `tell(chat, user, content)` sends the bot a message of that user's.

    Attributes:
        charges: Each payment by its charge id, with its `chat`, its `user` and `refunded`.
    """

    def __init__(self, chats: Chats, tell: Callable[[int, int, Json], object]) -> None:
        self.charges: dict[str, Json] = {}
        self._chats = chats
        self._tell = tell
        self._invoices: dict[int, Json] = {}
        self._queries: dict[str, tuple[int, int, Json]] = {}
        self._numbers = count(1)

    def create_link(self, params: Json) -> str:
        _order_of(params)
        return f"https://t.me/$invoice{next(self._numbers)}"

    def send_invoice(self, params: Json) -> Json:
        order = _order_of(params)
        message = self._chats.send({**params, "text": params["title"]})
        self._invoices[message["chat"]["id"]] = order
        shown = {name: params[name] for name in ("title", "description")} | {"start_parameter": ""}
        del message["text"]
        return message | {"invoice": shown | {n: order[n] for n in ("currency", "total_amount")}}

    def begin(self, chat: int, user: Json) -> Json:
        """The `pre_checkout_query` for the chat's last invoice."""
        if (order := self._invoices.get(chat)) is None:
            raise LookupError(f"chat {chat} has no invoice to pay: wait for the bot to send one")
        self._queries[query := f"checkout-{next(self._numbers)}"] = chat, user["id"], order
        return order | {"id": query, "from": user}

    def answer(self, params: Json) -> None:
        is_accepted = str(params.get("ok")).lower() in ("true", "1")
        if not is_accepted and not params.get("error_message"):
            raise bad_request('parameter "error_message" is required')
        if (query := self._queries.pop(str(params.get("pre_checkout_query_id")), None)) is None:
            raise bad_request(
                "query is too old and response timeout expired or query ID is invalid"
            )
        if is_accepted:
            chat, user, order = query
            charge = f"charge-{next(self._numbers)}"
            ids = {"telegram_payment_charge_id": charge, "provider_payment_charge_id": ""}
            self.charges[charge] = order | ids | {"chat": chat, "user": user, "refunded": False}
            self._tell(chat, user, {"successful_payment": order | ids})

    def refund(self, params: Json) -> None:
        charge = self.charges.get(str(params.get("telegram_payment_charge_id")))
        if charge is None or str(charge["user"]) != str(params.get("user_id")):
            raise bad_request("CHARGE_NOT_FOUND")
        if charge["refunded"]:
            raise bad_request("CHARGE_ALREADY_REFUNDED")
        charge["refunded"] = True
        facts = {n: value for n, value in charge.items() if n not in ("chat", "user", "refunded")}
        self._tell(charge["chat"], charge["user"], {"refunded_payment": facts})


def _order_of(params: Json) -> Json:
    for name in _REQUIRED:
        if not params.get(name):
            raise bad_request(f'parameter "{name}" is required')
    total = sum(price["amount"] for price in nested(params, "prices"))
    if total <= 0:
        raise bad_request("CURRENCY_TOTAL_AMOUNT_INVALID")
    payload = params["payload"]
    return {"currency": params["currency"], "total_amount": total, "invoice_payload": payload}
