package main

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
)

// OrderPlaced travels under Watermill's default name, "main.OrderPlaced".
type OrderPlaced struct {
	OrderID string    `json:"order_id"`
	At      time.Time `json:"at"`
	Items   []string  `json:"items"`
	Receipt []byte    `json:"receipt"`
}

type OrderPaid struct {
	OrderID string `json:"order_id"`
	Cents   int64  `json:"cents"`
}

// An anyEvent has one of its fields set.
type anyEvent struct {
	Placed *OrderPlaced `json:"placed,omitempty"`
	Paid   *OrderPaid   `json:"paid,omitempty"`
}

func publishEvents(bus backend, topic string) {
	events := must(cqrs.NewEventBusWithConfig(bus.publisher(), cqrs.EventBusConfig{
		GeneratePublishTopic: always[cqrs.GenerateEventPublishTopicParams](topic),
		Marshaler:            cqrs.JSONMarshaler{},
	}))
	forEachInput(func(event anyEvent) {
		if event.Placed != nil {
			check(events.Publish(ctx, event.Placed))
		} else {
			check(events.Publish(ctx, event.Paid))
		}
	})
}

func printEvents(bus backend, topic string) {
	runRouter(func(router *message.Router) {
		processor := must(cqrs.NewEventGroupProcessorWithConfig(router, cqrs.EventGroupProcessorConfig{
			GenerateSubscribeTopic: always[cqrs.EventGroupProcessorGenerateSubscribeTopicParams](topic),
			SubscriberConstructor:  always[cqrs.EventGroupProcessorSubscriberConstructorParams](bus.subscriber(*group)),
			Marshaler:              cqrs.JSONMarshaler{},
			AckOnUnknownEvent:      true,
		}))
		check(processor.AddHandlersGroup("print",
			cqrs.NewGroupEventHandler(func(_ context.Context, event *OrderPlaced) error {
				return show(anyEvent{Placed: event})
			}),
			cqrs.NewGroupEventHandler(func(_ context.Context, event *OrderPaid) error {
				return show(anyEvent{Paid: event})
			}),
		))
	})
}

// always makes one of the callbacks that Watermill's components take in place of a value.
func always[Params, T any](value T) func(Params) (T, error) {
	return func(Params) (T, error) { return value, nil }
}
