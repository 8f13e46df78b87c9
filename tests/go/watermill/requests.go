package main

import (
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/components/requestreply"
	"github.com/ThreeDotsLabs/watermill/message"
)

// CheckStock is answered with a Stock.
type CheckStock struct {
	SKU string `json:"sku"`
}

type Stock struct {
	SKU  string `json:"sku"`
	Left int    `json:"left"`
}

// ListShelves is answered with a slice, which Go cannot decode from an object.
type ListShelves CheckStock

// A question has one of its fields set.
type question struct {
	Stock   *CheckStock  `json:"stock"`
	Shelves *ListShelves `json:"shelves"`
}

func ask(bus backend, topic string) {
	commands := must(cqrs.NewCommandBusWithConfig(bus.publisher(), cqrs.CommandBusConfig{
		GeneratePublishTopic: always[cqrs.CommandBusGeneratePublishTopicParams](topic),
		Marshaler:            cqrs.JSONMarshaler{},
	}))
	stock, shelves := replies[Stock](bus, topic), replies[[]int](bus, topic)
	forEachInput(func(q question) {
		if q.Stock != nil {
			showReply(must(requestreply.SendWithReply(ctx, commands, stock, q.Stock)))
		} else {
			showReply(must(requestreply.SendWithReply(ctx, commands, shelves, q.Shelves)))
		}
	})
}

func showReply[Result any](reply requestreply.Reply[Result]) {
	if reply.Error != nil {
		check(show(map[string]any{"error": reply.Error.Error()}))
	} else {
		check(show(map[string]any{"result": reply.HandlerResult}))
	}
}

func answer(bus backend, topic string) {
	checkStock := func(_ context.Context, query *CheckStock) (Stock, error) {
		if query.SKU == "unknown" {
			return Stock{}, errors.New("no such article")
		}
		return Stock{query.SKU, len(query.SKU)}, nil
	}
	listShelves := func(_ context.Context, query *ListShelves) (shelves []int, _ error) {
		for shelf := range len(query.SKU) {
			shelves = append(shelves, shelf)
		}
		return shelves, nil
	}
	groupOf := func(params cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) {
		return bus.subscriber(*group + "." + params.HandlerName), nil
	}
	runRouter(func(router *message.Router) {
		processor := must(cqrs.NewCommandProcessorWithConfig(router, cqrs.CommandProcessorConfig{
			GenerateSubscribeTopic: always[cqrs.CommandProcessorGenerateSubscribeTopicParams](topic),
			SubscriberConstructor:  groupOf,
			Marshaler:              cqrs.JSONMarshaler{},
		}))
		check(processor.AddHandlers(
			requestreply.NewCommandHandlerWithResult("stock", replies[Stock](bus, topic), checkStock),
			requestreply.NewCommandHandlerWithResult("shelves", replies[[]int](bus, topic), listShelves),
		))
	})
}

func replies[Result any](bus backend, topic string) requestreply.Backend[Result] {
	topic += ".replies"
	return must(requestreply.NewPubSubBackend(requestreply.PubSubBackendConfig{
		Publisher:              bus.publisher(),
		SubscriberConstructor:  always[requestreply.PubSubBackendSubscribeParams](bus.subscriber("")),
		GeneratePublishTopic:   always[requestreply.PubSubBackendPublishParams](topic),
		GenerateSubscribeTopic: always[requestreply.PubSubBackendSubscribeParams](topic),
		AckCommandErrors:       true,
	}, requestreply.BackendPubsubJSONMarshaler[Result]{}))
}
