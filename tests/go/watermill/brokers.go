package main

import (
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	natsgo "github.com/nats-io/nats.go"
)

// openAmqp is Watermill's durable pub/sub as it comes, with a classic queue for each group.
func openAmqp(address string) backend {
	return backend{
		func() message.Publisher {
			config := amqp.NewDurablePubSubConfig(address, nil)
			config.Publish.ConfirmDelivery = true
			return must(amqp.NewPublisher(config, logger))
		},
		func(group string) message.Subscriber {
			name := amqp.GenerateQueueNameTopicNameWithSuffix(group)
			return must(amqp.NewSubscriber(amqp.NewDurablePubSubConfig(address, name), logger))
		},
	}
}

func openNats(address string) backend {
	return backend{
		func() message.Publisher {
			jetStream := nats.JetStreamConfig{AutoProvision: true}
			return must(nats.NewPublisher(nats.PublisherConfig{URL: address, JetStream: jetStream}, logger))
		},
		func(group string) message.Subscriber {
			jetStream := nats.JetStreamConfig{
				AutoProvision:    true,
				DurablePrefix:    group,
				SubscribeOptions: []natsgo.SubOpt{natsgo.DeliverAll(), natsgo.AckExplicit()},
			}
			config := nats.SubscriberConfig{URL: address, JetStream: jetStream}
			return must(nats.NewSubscriber(config, logger))
		},
	}
}
