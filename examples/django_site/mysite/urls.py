"""The shop's two URLs."""

from django.urls import path
from shop import views

urlpatterns = [path("orders", views.place_order), path("receipts/<result_id>", views.receipt)]
