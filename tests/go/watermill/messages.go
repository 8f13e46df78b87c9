package main

import (
	"errors"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
)

// A plainMessage is a message as JSON, where the payload is in base64.
type plainMessage struct {
	UUID     string           `json:"uuid"`
	Payload  []byte           `json:"payload"`
	Metadata message.Metadata `json:"metadata"`
}

func publish(bus backend, topic string) {
	publisher := bus.publisher()
	forEachInput(func(plain plainMessage) {
		msg := message.NewMessage(plain.UUID, plain.Payload)
		msg.Metadata = plain.Metadata
		check(publisher.Publish(topic, msg))
	})
}

func printMessages(bus backend, topic string) {
	runRouter(func(router *message.Router) {
		router.AddConsumerHandler("print", topic, bus.subscriber(*group), func(msg *message.Message) error {
			return show(plainMessage{msg.UUID, append([]byte{}, msg.Payload...), msg.Metadata})
		})
	})
}

// relay passes payloads on to -to under their correlation ids. It poisons the payload "bad".
func relay(bus backend, topic string) {
	publisher := bus.publisher()
	passOn := func(msg *message.Message) ([]*message.Message, error) {
		if string(msg.Payload) == "bad" {
			return nil, errors.New("it is bad")
		}
		return []*message.Message{message.NewMessage(watermill.NewUUID(), msg.Payload)}, nil
	}
	runRouter(func(router *message.Router) {
		poison := must(middleware.PoisonQueue(publisher, topic+".poison"))
		router.AddMiddleware(middleware.CorrelationID, poison)
		router.AddHandler("relay", topic, bus.subscriber(*group), *output, publisher, passOn)
	})
}
