package main

import (
	"log"
	"net/url"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	"github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
)

// A backend has Watermill's default wire format, and the fastest settings found that still ack
// only what was handled. A subscriber starts at the oldest message; with no group it gets them all.
type backend struct {
	publisher  func() message.Publisher
	subscriber func(group string) message.Subscriber
}

func open(address string) backend {
	switch parsed := must(url.Parse(address)); parsed.Scheme {
	case "redis":
		return openRedis(address)
	case "kafka":
		return openKafka([]string{parsed.Host})
	case "amqp":
		return openAmqp(address)
	case "nats":
		return openNats(address)
	case "postgresql":
		return openPostgres(address)
	default:
		log.Fatalf("there is no backend for %s://", parsed.Scheme)
		return backend{}
	}
}

func openRedis(address string) backend {
	options := must(redis.ParseURL(address))
	// Each subscriber reads, acks and publishes at the same time, and none should wait its turn.
	options.PoolSize = 100 + 3**subscribers
	client := redis.NewClient(options)
	return backend{
		func() message.Publisher {
			return must(redisstream.NewPublisher(redisstream.PublisherConfig{Client: client}, logger))
		},
		func(group string) message.Subscriber {
			config := redisstream.SubscriberConfig{
				Client: client, ConsumerGroup: group, FanOutOldestId: "0",
			}
			return must(redisstream.NewSubscriber(config, logger))
		},
	}
}

func openKafka(brokers []string) backend {
	return backend{
		func() message.Publisher {
			config := kafka.PublisherConfig{Brokers: brokers, Marshaler: keyFromMetadata{}}
			return must(kafka.NewPublisher(config, logger))
		},
		func(group string) message.Subscriber {
			client := kafka.DefaultSaramaSubscriberConfig()
			client.Consumer.Offsets.Initial = sarama.OffsetOldest
			// It commits only acked offsets. The benchmark's clock goes by commits, so the default
			// of one a second would count against it.
			client.Consumer.Offsets.AutoCommit.Interval = 20 * time.Millisecond
			client.ChannelBufferSize = 4096
			config := kafka.SubscriberConfig{
				Brokers: brokers, ConsumerGroup: group, OverwriteSaramaConfig: client,
			}
			return must(kafka.NewSubscriber(config, logger))
		},
	}
}

// keyFromMetadata gives a record a key only if it has the metadata "partition_key". Watermill's
// partitioning marshaler would give the others an empty one.
type keyFromMetadata struct{ kafka.DefaultMarshaler }

func (m keyFromMetadata) Marshal(topic string, msg *message.Message) (*sarama.ProducerMessage, error) {
	record, err := m.DefaultMarshaler.Marshal(topic, msg)
	if key := msg.Metadata.Get("partition_key"); err == nil && key != "" {
		record.Key = sarama.StringEncoder(key)
	}
	return record, err
}

func openPostgres(address string) backend {
	db := sql.BeginnerFromPgx(must(pgxpool.New(ctx, address)))
	schema := sql.DefaultPostgreSQLSchema{
		GeneratePayloadType: func(string) string { return "BYTEA" },
		SubscribeBatchSize:  *batch,
	}
	return backend{
		func() message.Publisher {
			return must(sql.NewPublisher(db, sql.PublisherConfig{SchemaAdapter: schema}, logger))
		},
		func(group string) message.Subscriber {
			config := sql.SubscriberConfig{
				ConsumerGroup:  group,
				SchemaAdapter:  schema,
				OffsetsAdapter: sql.DefaultPostgreSQLOffsetsAdapter{},
				AckDeadline:    new(time.Duration), // None, which saves a timer for each message.
			}
			return must(sql.NewSubscriber(db, config, logger))
		},
	}
}
