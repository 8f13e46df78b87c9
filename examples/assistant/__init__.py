"""An LLM bot for Telegram that pays for no finished call twice.

It merges a burst of messages, streams its answer, obeys /stop, limits each user and the whole token
budget, transcribes a voice message in paid stages, and polls the provider's batch for /batch. All
its state is in the bus, so it can be restarted, or run as several replicas.

python -m examples.assistant                          # against a fake, with a scripted user
TELEGRAM_TOKEN=123:abc python -m examples.assistant   # against Telegram, with bot.db as its bus
HEADRACE_URL=redis://localhost ...                    # another bus

bot.py is the bot. Replace provider.py with calls to a real model.
"""
