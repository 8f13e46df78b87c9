"""A handler for payments and a schedule, which the worker finds by this module's name."""

from dataclasses import dataclass

from headrace.integrations.django import bus, router
from headrace.pubsub.cron import Cron
from shop.models import Order


@dataclass
class Payment:
    order_id: int


@router.handler("paid", topic="payments")
def mark_paid(payment: Payment) -> None:
    Order.objects.filter(pk=payment.order_id).update(state="paid")


@router.handler("tidy", topic="0 3 * * *", subscriber=Cron(bus))
def delete_expired(_tick: str) -> None:
    Order.objects.filter(state="expired").delete()
