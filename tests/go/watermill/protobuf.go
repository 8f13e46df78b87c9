package main

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"google.golang.org/protobuf/types/known/apipb"
	"google.golang.org/protobuf/types/known/durationpb"
)

// An anyProto has one of its fields set. The types ship with Protobuf, so nothing is generated.
type anyProto struct {
	Mixin    *apipb.Mixin         `json:"mixin,omitempty"`
	Duration *durationpb.Duration `json:"duration,omitempty"`
}

func publishProto(bus backend, topic string) {
	events := must(cqrs.NewEventBusWithConfig(bus.publisher(), cqrs.EventBusConfig{
		GeneratePublishTopic: always[cqrs.GenerateEventPublishTopicParams](topic),
		Marshaler:            cqrs.ProtoMarshaler{},
	}))
	forEachInput(func(event anyProto) {
		if event.Mixin != nil {
			check(events.Publish(ctx, event.Mixin))
		} else {
			check(events.Publish(ctx, event.Duration))
		}
	})
}

func printProto(bus backend, topic string) {
	runRouter(func(router *message.Router) {
		processor := must(cqrs.NewEventGroupProcessorWithConfig(router, cqrs.EventGroupProcessorConfig{
			GenerateSubscribeTopic: always[cqrs.EventGroupProcessorGenerateSubscribeTopicParams](topic),
			SubscriberConstructor:  always[cqrs.EventGroupProcessorSubscriberConstructorParams](bus.subscriber(*group)),
			Marshaler:              cqrs.ProtoMarshaler{},
		}))
		check(processor.AddHandlersGroup("print",
			cqrs.NewGroupEventHandler(func(_ context.Context, event *apipb.Mixin) error {
				return show(anyProto{Mixin: event})
			}),
			cqrs.NewGroupEventHandler(func(_ context.Context, event *durationpb.Duration) error {
				return show(anyProto{Duration: event})
			}),
		))
	})
}
