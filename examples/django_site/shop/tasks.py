"""Tasks that send a receipt and expire an unpaid order."""

from django.core.mail import send_mail

from shop.models import Order

try:
    from django.tasks import task
except ImportError:  # Django 5.2
    from django_tasks import task


@task(priority=10)
def send_receipt(order_id: int) -> str:
    order = Order.objects.get(pk=order_id)
    text = f"Thank you for ordering {order.item}."
    send_mail("Your receipt", text, "shop@example.com", ["customer@example.com"])
    return text


@task
async def expire_unpaid(order_id: int) -> None:
    await Order.objects.filter(pk=order_id, state="placed").aupdate(state="expired")
