"""A shop: an API, and payment, stock and mail services that talk through events.

uvicorn --app-dir examples --factory shop.app:create_app
curl localhost:8000/orders --json '{"id": 1, "item": "tea", "count": 2, "email": "ada@example.com"}'
curl localhost:8000/orders/1/payment --json '{"card": "good"}'
curl localhost:8000/orders/1

That keeps its tables and its messages in shop.db. To change that, set:

SHOP_DATABASE=postgresql+asyncpg://localhost/shop    # both in Postgres
HEADRACE_URL=redis://localhost                       # the messages in Redis
SHOP_PAY_WITHIN=10                                   # seconds until an unpaid order is cancelled

Read events.py first, then api.py and the services. app.py puts them together.
"""
