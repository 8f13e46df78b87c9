# What `make brokers` does, for those who prefer Docker. After `docker compose up --wait`:
#
#   export HEADRACE_REDIS_URL=redis://127.0.0.1:6379
#   export HEADRACE_POSTGRES_URL=postgresql://postgres:postgres@127.0.0.1:5432/postgres
#   export HEADRACE_NATS_URL=nats://127.0.0.1:4222
#   export HEADRACE_AMQP_URL=amqp://guest:guest@127.0.0.1:5672
#   export HEADRACE_KAFKA_URL='kafka://127.0.0.1:9092?create_topics=true'
#
# None has a secret password, so all are published on loopback only.
services:
  redis:
    image: redis:7
    command: ["redis-server", "--save", ""]
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 2s

  postgres:
    image: postgres:17
    ports: ["127.0.0.1:5432:5432"]
    environment:
      POSTGRES_PASSWORD: postgres
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1"]
      interval: 2s

  nats:
    image: nats:2-alpine
    command: ["--jetstream", "--http_port", "8222"]
    ports: ["127.0.0.1:4222:4222"]
    healthcheck:
      test: ["CMD", "wget", "--quiet", "--spider", "http://127.0.0.1:8222/healthz"]
      interval: 2s

  rabbitmq:
    image: rabbitmq:4.2
    ports: ["127.0.0.1:5672:5672"]
    healthcheck:
      test: ["CMD", "bash", "-c", "</dev/tcp/127.0.0.1/5672"]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.1.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: 1000
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server 127.0.0.1:9092 --list
      interval: 5s
      retries: 12
