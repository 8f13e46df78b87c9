package main

import (
	"bytes"
	"strconv"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
)

// fill makes a topic's tables, and stores -count messages of 256 bytes in them.
func fill(bus backend, topic string) {
	check(bus.subscriber(*group).(message.SubscribeInitializer).SubscribeInitialize(topic))
	publisher, payload := bus.publisher(), bytes.Repeat([]byte("x"), 256)
	for left := *count; left > 0; left -= 1000 {
		messages := make([]*message.Message, min(left, 1000))
		for i := range messages {
			messages[i] = message.NewMessage(watermill.NewUUID(), payload)
		}
		check(publisher.Publish(topic, messages...))
	}
}

// consume acks every message, after publishing its payload if there is a -to.
func consume(bus backend, topic string) {
	ignore := func(*message.Message) error { return nil }
	passOn := func(msg *message.Message) ([]*message.Message, error) {
		return []*message.Message{message.NewMessage(msg.UUID, msg.Payload)}, nil
	}
	runRouter(func(router *message.Router) {
		for i := range *subscribers {
			name, subscriber := strconv.Itoa(i), bus.subscriber(*group)
			if *output == "" {
				router.AddConsumerHandler(name, topic, subscriber, ignore)
			} else {
				router.AddHandler(name, topic, subscriber, *output, bus.publisher(), passOn)
			}
		}
	})
}
