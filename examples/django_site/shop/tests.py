"""Tests that run the tasks and handlers with `drain()`."""

from datetime import timedelta

import pytest

from headrace import Message, blocking
from headrace.integrations.django import bus, drain
from shop.models import Order

pytestmark = pytest.mark.django_db


def test_an_order_gets_a_receipt(client, mailoutbox):
    receipt = client.post("/orders", {"item": "tea"}).json()["receipt"]
    assert client.get(f"/receipts/{receipt}").json()["status"] == "READY"
    drain()
    assert client.get(f"/receipts/{receipt}").json()["status"] == "SUCCESSFUL"
    assert [mail.body for mail in mailoutbox] == ["Thank you for ordering tea."]


def test_a_refused_order_gets_no_receipt(client, mailoutbox):
    assert client.post("/orders", {"item": "caviar"}).status_code == 409
    drain()
    assert mailoutbox == []


def test_only_an_unpaid_order_expires(client):
    paid, unpaid = (client.post("/orders", {"item": "tea"}).json()["order"] for _ in range(2))
    blocking(bus).publish("payments", Message.of({"order_id": paid}))
    drain()
    assert dict(Order.objects.values_list("pk", "state")) == {paid: "paid", unpaid: "placed"}
    drain(advance=timedelta(hours=1))
    assert not Order.objects.filter(state="placed").exists()
    assert Order.objects.get(pk=paid).state == "paid"


def test_expired_orders_are_deleted_each_night():
    Order.objects.create(item="tea", state="expired")
    drain(advance=timedelta(days=1))
    assert not Order.objects.exists()
