"""Views that place an order and report on its receipt."""

from datetime import timedelta

from django.db import transaction
from django.http import JsonResponse
from django.utils import timezone
from django.views.decorators.http import require_POST

from shop.models import Order
from shop.tasks import expire_unpaid, send_receipt

IN_STOCK = {"tea", "coffee"}


@require_POST
@transaction.atomic
def place_order(request):
    order = Order.objects.create(item=request.POST["item"])
    result = send_receipt.enqueue(order.pk)
    expire_unpaid.using(run_after=timezone.now() + timedelta(hours=1)).enqueue(order.pk)
    if order.item not in IN_STOCK:
        transaction.set_rollback(True)  # The order is undone, and so are both tasks.
        return JsonResponse({"error": "out of stock"}, status=409)
    return JsonResponse({"order": order.pk, "receipt": result.id}, status=201)


def receipt(_request, result_id):
    result = send_receipt.get_result(result_id)
    text = result.return_value if result.status == "SUCCESSFUL" else None
    return JsonResponse({"status": result.status, "text": text})
