"""A circuit breaker around a conversation engine that cannot get the answer it wants."""

from stallwatch import CircuitBreaker

breaker = CircuitBreaker(degraded_mode="tell_user")
state = {"stage": "identify the order", "order_id": None}

for reply in ["I don't have it.", "I told you, I lost it.", "No.", "Are you listening?"]:
    verdict = breaker.record(state)
    print(f"User: {reply}")
    print("Bot: What is your order number?" if verdict.action == "continue" else verdict.message)

print(f"Circuit: {breaker.state}")
